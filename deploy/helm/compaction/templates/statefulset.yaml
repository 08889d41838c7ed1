{{- $name := include "compaction.name" . }}
{{- $postgres := .Values.postgres.existingSecret }}
{{- $tls := .Values.tls.existingSecret }}
{{- $ports := .Values.ports }}
{{- if and (gt (int .Values.replicaCount) 1) (not $postgres) }}
{{- fail "Several replicas cannot share SQLite. Set postgres.existingSecret, or replicaCount=1." }}
{{- end }}
{{- if lt (values $ports | toStrings | uniq | len) 3 }}
{{- fail "ports.grpc, ports.http and ports.metrics must differ." }}
{{- end }}
# Each pod has a name that clients can count on, and it stops before its successor starts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "compaction.labels" (list . "service") | nindent 4 }}
spec:
  replicas: {{ int .Values.replicaCount }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "compaction.selector" (list . "service") | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "compaction.selector" (list . "service") | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (include "compaction.config" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "compaction.pod" (list . .Values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.config.drain_seconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "compaction.selector" (list . "service") | nindent 14 }}
      containers:
        - name: compaction
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [compaction, serve, --config, /etc/compaction/config.yaml]
          # Read-only, so that a mistyped PostgreSQL URL cannot become a SQLite file in each pod.
          workingDir: /etc/compaction
          env:
            # The image's own value would win over the config file's.
            - {name: COMPACTION_HOST, value: {{ quote .Values.config.host }}}
            - {name: HOME, value: /tmp}
            {{- include "compaction.fromSecret" (list "COMPACTION_TOKEN" (include "compaction.tokenSecret" .) .Values.token.key) | nindent 12 }}
            {{- include "compaction.fromSecret" (list "COMPACTION_STORE" $postgres .Values.postgres.key) | nindent 12 }}
            {{- include "compaction.modelEnv" . | nindent 12 }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range $port, $number := $ports }}
            - {name: {{ $port }}, containerPort: {{ int $number }}}
            {{- end }}
          {{- /* Kubelet's gRPC probe speaks no TLS. The metrics port is plain, and on the same event loop. */}}
          {{- $grpc := printf "grpc: {port: %d}" (int $ports.grpc) }}
          {{- $listening := ternary "tcpSocket: {port: grpc}" $grpc (ne $tls "") }}
          {{- $engines := include "compaction.engines" . | fromJsonArray | len | max 1 }}
          # The service listens once its engines answer. This outlasts its own wait for them.
          startupProbe:
            {{ $listening }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add (mul .Values.config.engine_wait_seconds $engines) 600) 5 }}
          readinessProbe:
            {{ $listening }}
            periodSeconds: 10
            timeoutSeconds: 10
          # It asks neither the engines nor the store: a restart would mend neither.
          livenessProbe:
            {{ ternary "httpGet: {port: metrics, path: /health}" $grpc (ne $tls "") }}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          lifecycle:
            # Time for the cluster to stop sending new connections here.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: config, mountPath: /etc/compaction, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if not $postgres }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/compaction-tls, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- if not $postgres }}
        - name: data
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
        {{- end }}
        {{- if $tls }}
        - {name: tls, secret: {secretName: {{ quote $tls }}}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
