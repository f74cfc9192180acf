{{/* The name of every object. A release name has at most 53 characters, so this is a valid label value. */}}
{{- define "shf.name" -}}
{{ .Release.Name }}{{ if not (contains "shf" .Release.Name) }}-shf{{ end }}
{{- end }}

{{/* Also the selector, which is immutable: applied copies of kubernetes.yaml have exactly this label. */}}
{{- define "shf.labels" -}}
app.kubernetes.io/name: {{ include "shf.name" . }}
{{- end }}

{{/* PromQL matchers for this release's series, with the labels that the ServiceMonitor gives them. */}}
{{- define "shf.matchers" -}}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "prometheusRule and keda.backlog query the ServiceMonitor's series: set serviceMonitor.enabled=true" }}
{{- end -}}
namespace={{ quote .Release.Namespace }}, job={{ include "shf.name" . | quote }}
{{- end }}

{{/*
The total backlog. Every replica exports a subscription's whole backlog, hence max. More replicas do not help one that
is paused or whose endpoint is down, so that counts as 0.
*/}}
{{- define "shf.backlogQuery" -}}
{{- $matchers := include "shf.matchers" . }}
{{- with .Values.keda.backlog.subscriptions }}
{{- $patterns := list }}
{{- range . }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
{{- $matchers = printf "%s, subscription=~%q" $matchers (join "|" $patterns) }}
{{- end -}}
sum(max by (subscription) (
  shf_backlog_messages{ {{- $matchers -}} }
  unless ignoring (state) shf_subscription_state{ {{- $matchers }}, state=~"paused|endpoint down"}
  or 0 * shf_backlog_messages{ {{- $matchers -}} }
))
{{- end }}
