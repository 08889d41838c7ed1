apiVersion: v1
kind: Service
metadata:
  name: {{ include "compaction.name" . }}
  labels: {{- include "compaction.labels" (list . "service") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "compaction.selector" (list . "service") | nindent 4 }}
  ports:
    {{- include "compaction.servicePorts" . | nindent 4 }}
---
# Names each pod. Metrics need no token, so only this Service has them, and no load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "compaction.name" . }}-pods
  labels: {{- include "compaction.labels" (list . "pods") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "compaction.selector" (list . "service") | nindent 4 }}
  ports:
    {{- include "compaction.servicePorts" . | nindent 4 }}
    - {name: metrics, port: {{ int .Values.ports.metrics }}}
