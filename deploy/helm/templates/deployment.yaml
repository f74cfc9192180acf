{{- $repository := required "image.repository is required: push the image to your registry" .Values.image.repository }}
{{- $annotations := dict "checksum/config" (include (print .Template.BasePath "/configmap.yaml") . | sha256sum) }}
{{- if not .Values.serviceMonitor.enabled }}
{{- $_ := set $annotations "prometheus.io/scrape" "true" }}
{{- $_ := set $annotations "prometheus.io/port" (int .Values.adminPort | toString) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shf.name" . }}
  labels:
    {{- include "shf.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "shf.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "shf.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- mergeOverwrite $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      # Longer than shutdown-grace, so that requests in flight can finish.
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      automountServiceAccountToken: false
      {{- range $key := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "serviceAccountName"
        "tolerations" "topologySpreadConstraints" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: shf
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          {{- with .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.envSecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: admin, containerPort: {{ int .Values.adminPort }}}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          # Not /readyz: restarting shf does not fix an unreachable broker.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          # Blocks a rollout if the new pods cannot connect to the broker.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/shf, readOnly: true}
            {{- range $index, $name := .Values.mountedSecrets }}
            - {name: secret-{{ $index }}, mountPath: {{ print "/run/secrets/" $name | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "shf.name" . }}}
        {{- range $index, $name := .Values.mountedSecrets }}
        - name: secret-{{ $index }}
          secret: {secretName: {{ quote $name }}}
        {{- end }}
