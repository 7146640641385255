apiVersion: v1
kind: Service
metadata:
  name: {{ include "raygate.name" . }}
  labels: {{- include "raygate.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "raygate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
