# A Secret, because the configuration may hold headers and passwords.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "raygate.name" . }}-config
  labels: {{- include "raygate.labels" . | nindent 4 }}
data:
  config.yaml: {{ include "raygate.config" . | b64enc }}
