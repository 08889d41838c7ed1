{{- $wanted := dict }}
{{- if not .Values.token.existingSecret }}
{{- $_ := set $wanted (include "compaction.tokenSecret" .) .Values.token.key }}
{{- end }}
{{- if and .Values.vllm.enabled (not .Values.engineKey.existingSecret) }}
{{- $_ := set $wanted (include "compaction.engineKeySecret" .) .Values.engineKey.key }}
{{- end }}
{{- range $name, $key := $wanted }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "compaction.labels" (list $ "service") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- /* Running workers hold the value, so an upgrade takes it from the cluster. */}}
  {{ quote $key }}: {{ lookup "v1" "Secret" $.Release.Namespace $name | dig "data" $key (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
