# docs/deploy.md has examples. Secrets are given by name; none is written in these values.

image:
  # Build deploy/Dockerfile, and push it to where your cluster pulls from.
  repository: compaction
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# A Hugging Face name, or a folder that volumeMounts provides.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# URLs of running vLLM servers. With none, and vllm.enabled off, the model runs in-process.
engines: []
# A template's text, instead of the model's own: --set-file chatTemplate=FILE
chatTemplate: ""
# The service's config file (docs/serving.md), less the keys that the chart sets.
config:
  # "::" on an IPv6 cluster.
  host: 0.0.0.0
  log_format: json
  # For each engine. It covers pulling vLLM's image and loading the weights.
  engine_wait_seconds: 3600
  drain_seconds: 60

# More than 1 needs postgres.existingSecret.
replicaCount: 1
# The volume for SQLite, unless the store is PostgreSQL. It outlives the release.
persistence:
  existingClaim: ""
  storageClass: ""
  size: 50Gi
# Holds a postgresql:// URL.
postgres: {existingSecret: "", key: uri}

# What clients must present. By default it is generated once, and kept.
token: {existingSecret: "", key: token}
# vLLM's API key. By default it is generated for the chart's own vLLM, and unset for others.
engineKey: {existingSecret: "", key: key}
# For gated models.
huggingFace: {existingSecret: "", key: token}
# A Secret of type kubernetes.io/tls, for the gRPC and HTTP ports.
tls: {existingSecret: ""}

ports: {grpc: 50051, http: 8080, metrics: 9090}
service:
  type: ClusterIP
  annotations: {}

# Applies to the service and to vLLM, where there are several pods.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Each list holds NetworkPolicy peers. An empty one admits nobody.
networkPolicy:
  enabled: false
  # Workers and trainers: the gRPC and HTTP ports. Default: this namespace's pods.
  clients: [{podSelector: {}}]
  # Sandboxes: the HTTP port alone.
  agents: []
  # Prometheus: the metrics port.
  monitoring: []
  # Whoever updates the weights: every port of the chart's vLLM.
  trainers: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Allow config.limits.cache_bytes (2 GiB) and 1 GB more.
resources:
  requests: {cpu: 1, memory: 3Gi}
env: []
volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

vllm:
  enabled: false
  replicaCount: 1
  image:
    repository: vllm/vllm-openai
    tag: v0.32.0
    pullPolicy: IfNotPresent
  # After the flags that the service needs. For example: [--max-model-len=32768]
  args: []
  port: 8000
  resources:
    limits: {nvidia.com/gpu: 1}
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  serviceAccountName: ""
  # The user that vLLM's image provides.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
