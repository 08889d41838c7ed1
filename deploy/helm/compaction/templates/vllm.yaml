{{- if .Values.vllm.enabled }}
{{- $name := printf "%s-vllm" (include "compaction.name" .) }}
{{- $vllm := .Values.vllm }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "compaction.labels" (list . "vllm") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "compaction.selector" (list . "vllm") | nindent 4 }}
  ports:
    - {name: http, port: {{ int $vllm.port }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "compaction.labels" (list . "vllm") | nindent 4 }}
spec:
  replicas: {{ int $vllm.replicaCount }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "compaction.selector" (list . "vllm") | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "compaction.selector" (list . "vllm") | fromYaml) $vllm.podLabels | toJson }}
      annotations: {{ toJson $vllm.podAnnotations }}
    spec:
      {{- include "compaction.pod" (list . $vllm) | nindent 6 }}
      containers:
        - name: vllm
          image: {{ printf "%s:%s" $vllm.image.repository $vllm.image.tag | quote }}
          imagePullPolicy: {{ $vllm.image.pullPolicy }}
          command: [vllm, serve]
          args:
            - {{ quote .Values.model }}
            - --enable-scale-out
            - --logprobs-mode=processed_logprobs
            - --generation-config=vllm
            {{- range $vllm.args }}
            - {{ toJson . }}
            {{- end }}
            - {{ printf "--host=%s" .Values.config.host | quote }}
            - --port={{ int $vllm.port }}
          workingDir: /home/vllm
          env:
            - {name: HOME, value: /home/vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "compaction.modelEnv" . | nindent 12 }}
            {{- range $vllm.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $vllm.port }}}
          startupProbe:
            httpGet: {port: http, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.config.engine_wait_seconds 600) 5 }}
          # Not /health, which newer versions fail while paused. A restart loses the trained weights.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources: {{ toJson $vllm.resources }}
          securityContext: {{ toJson $vllm.securityContext }}
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
            {{- range $vllm.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        # Tensor parallelism needs more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- range $vllm.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
