apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "compaction.name" . }}
  labels: {{- include "compaction.labels" (list . "service") | nindent 4 }}
data:
  # For clients, which can take it by reference.
  address: {{ include "compaction.address" . | quote }}
  {{- include "compaction.config" . | nindent 2 }}
