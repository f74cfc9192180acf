apiVersion: v1
kind: Service
metadata:
  name: {{ include "shf.name" . }}
  labels:
    {{- include "shf.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # pods that cannot reach the broker must still be scraped
  selector:
    {{- include "shf.labels" . | nindent 4 }}
  ports:
    - {name: admin, port: {{ int .Values.adminPort }}, targetPort: admin}
