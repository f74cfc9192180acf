{{- $config := required "config is required: pass --set-file config=FILE" .Values.config }}
{{- if regexMatch `\x{FFFD}` $config }}
{{- fail "config is not UTF-8 text: save it as UTF-8" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shf.name" . }}
  labels:
    {{- include "shf.labels" . | nindent 4 }}
data:
  {{- if regexMatch `[^\t\n -~\pL]|<no value>` $config }}
  {{- /* toYaml corrupts some control characters and line separators, and Helm deletes every "<no value>". */}}
  forwarder.conf: {{ quote $config | replace "<" `\x3c` }}
  {{- else }}
  {{- dict "forwarder.conf" $config | toYaml | nindent 2 }}
  {{- end }}
  config.conf: |
    include required("forwarder.conf")
    forwarder.admin { listen = "0.0.0.0:{{ int .Values.adminPort }}", token = ${?ADMIN_TOKEN} }
