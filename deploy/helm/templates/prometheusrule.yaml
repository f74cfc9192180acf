{{- if .Values.prometheusRule.enabled }}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- $_ := required "files/alerts.yaml must link to deploy/prometheus/alerts.yaml, or be a copy of it" $alerts.groups }}
{{- /* Restrict every selector to this release, so that two releases neither share nor duplicate an alert. */}}
{{- $matchers := include "shf.matchers" . }}
{{- range $alerts.groups }}
{{- range .rules }}
{{- $query := replace `job="shf"` $matchers .expr }}
{{- $query = regexReplaceAll `\b(shf_\w+)(?:\{(.*?)\})?` $query (printf "${1}{%s, ${2}}" $matchers) }}
{{- $_ := set . "expr" (replace ", }" "}" $query) }}
{{- $_ := set .labels "namespace" $.Release.Namespace }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "shf.name" . }}
  labels:
    {{- merge (include "shf.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
