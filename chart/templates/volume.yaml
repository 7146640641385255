{{- if not (or (include "raygate.stateless" .) .Values.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "raygate.name" . }}
  labels: {{- include "raygate.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # It holds the history and the keys.
spec:
  accessModes: [ReadWriteOnce]
  {{- if kindIs "string" .Values.persistence.storageClass }}
  storageClassName: {{ .Values.persistence.storageClass | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size | quote }}}
{{- end }}
