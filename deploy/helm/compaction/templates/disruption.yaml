{{- $vllm := ternary .Values.vllm.replicaCount 0 .Values.vllm.enabled }}
{{- range $component, $count := dict "service" .Values.replicaCount "vllm" $vllm }}
{{- if and $.Values.podDisruptionBudget.enabled (gt (int $count) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "compaction.name" $ }}-{{ $component }}
  labels: {{- include "compaction.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "compaction.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
