{{- with .Values.keda }}
{{- if .enabled }}
{{- if gt (int .minReplicaCount) (int .maxReplicaCount) }}
{{- fail "keda.minReplicaCount must not exceed keda.maxReplicaCount" }}
{{- end }}
{{- if not (or .triggers (int .minReplicaCount)) }}
{{- fail "keda.minReplicaCount=0 requires keda.triggers: only a running replica exports the backlog" }}
{{- end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "shf.name" $ }}
  labels:
    {{- include "shf.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ include "shf.name" $ }}}
  minReplicaCount: {{ int .minReplicaCount }}
  maxReplicaCount: {{ int .maxReplicaCount }}
  triggers:
    {{- if .triggers }}
    {{- toYaml .triggers | nindent 4 }}
    {{- else }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "keda.backlog.prometheusUrl is required" .backlog.prometheusUrl | quote }}
        query: {{ include "shf.backlogQuery" $ | quote }}
        threshold: {{ int .backlog.messagesPerReplica | quote }}
        # The backlog is absent during a broker outage. That must keep the replica count, not read as 0.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
