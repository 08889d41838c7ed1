{{- if not (or .Values.postgres.existingSecret .Values.persistence.existingClaim) }}
# Not a volumeClaimTemplate, which no upgrade may resize or remove.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "compaction.name" . }}
  labels: {{- include "compaction.labels" (list . "service") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.persistence.size }}
{{- end }}
