{{- if .Values.networkPolicy.enabled }}
{{- $peers := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "compaction.name" . }}
  labels: {{- include "compaction.labels" (list . "service") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "compaction.selector" (list . "service") | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would admit everyone, so there is none for an empty list.
  ingress:
    {{- with $peers.clients }}
    - from: {{ toJson . }}
      ports: [{port: grpc}, {port: http}]
    {{- end }}
    {{- with $peers.agents }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
    {{- with $peers.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- if .Values.vllm.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "compaction.name" . }}-vllm
  labels: {{- include "compaction.labels" (list . "vllm") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "compaction.selector" (list . "vllm") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "compaction.selector" (list . "service") | nindent 14 }}
      ports: [{port: http}]
    {{- with $peers.trainers }}
    - from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
