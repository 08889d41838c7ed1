{{- define "compaction.name" -}}
{{- $usual := ternary .Release.Name (printf "%s-compaction" .Release.Name) (contains "compaction" .Release.Name) -}}
{{- $name := .Values.fullnameOverride | default $usual -}}
{{- /* A StatefulSet whose name is over 52 characters is accepted, and then makes no pods. */ -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,45}[a-z0-9])?$" $name) -}}
{{- fail (printf "The name %q must start with a letter, and have at most 47 letters, digits and hyphens. Set fullnameOverride." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* These two take (list ROOT COMPONENT). */}}
{{- define "compaction.selector" -}}
app.kubernetes.io/name: compaction
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "compaction.labels" -}}
{{ include "compaction.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* What the service's pods and vLLM's have in common. Takes (list ROOT THEIR_VALUES). */}}
{{- define "compaction.pod" -}}
automountServiceAccountToken: false
# Otherwise a Service's name can set COMPACTION_* or VLLM_* variables.
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
securityContext: {{ toJson (last .).podSecurityContext }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "compaction.tokenSecret" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "compaction.name" .)) }}
{{- end -}}

{{- define "compaction.engineKeySecret" -}}
{{- $generated := ternary (printf "%s-engine-key" (include "compaction.name" .)) "" .Values.vllm.enabled -}}
{{ .Values.engineKey.existingSecret | default $generated }}
{{- end -}}

{{/* Takes (list VARIABLE SECRET KEY). Without a secret there is no variable. */}}
{{- define "compaction.fromSecret" -}}
{{- if index . 1 -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . | quote }}}
{{- end -}}
{{- end -}}

{{- define "compaction.modelEnv" -}}
- {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
{{ include "compaction.fromSecret" (list "VLLM_API_KEY" (include "compaction.engineKeySecret" .) .Values.engineKey.key) }}
{{ include "compaction.fromSecret" (list "HF_TOKEN" .Values.huggingFace.existingSecret .Values.huggingFace.key) }}
{{- end -}}

{{/* As a JSON list. Each vLLM pod has its own URL, so that a rollout can stay with its prefix cache. */}}
{{- define "compaction.engines" -}}
{{- $urls := .Values.engines -}}
{{- $name := printf "%s-vllm" (include "compaction.name" .) -}}
{{- range until (ternary (int .Values.vllm.replicaCount) 0 .Values.vllm.enabled) -}}
{{- $urls = append $urls (printf "http://%s-%d.%s.%s.svc:%d" $name . $name $.Release.Namespace (int $.Values.vllm.port)) -}}
{{- end -}}
{{- toJson $urls -}}
{{- end -}}

{{/* What to give the SDK. It keeps a rollout on one replica only if it knows them all. */}}
{{- define "compaction.address" -}}
{{- $name := include "compaction.name" . -}}
{{- $end := printf "%s.svc:%d" .Release.Namespace (int .Values.ports.grpc) -}}
{{- if gt (int .Values.replicaCount) 1 -}}
{{- range until (int .Values.replicaCount) }}{{ if . }},{{ end }}{{ $name }}-{{ . }}.{{ $name }}-pods.{{ $end }}{{ end -}}
{{- else -}}
{{ $name }}.{{ $end }}
{{- end -}}
{{- end -}}

{{- define "compaction.config" -}}
{{- $own := dict "model" .Values.model "engines" (include "compaction.engines" . | fromJsonArray) -}}
{{- $own = merge $own (dict "port" .Values.ports.grpc "http_port" .Values.ports.http "metrics_port" .Values.ports.metrics) -}}
{{- if not .Values.postgres.existingSecret -}}
{{- $_ := set $own "store" "/data/compaction.db" -}}
{{- end -}}
{{- if .Values.tls.existingSecret -}}
{{- $own = merge $own (dict "tls_certificate" "/etc/compaction-tls/tls.crt" "tls_key" "/etc/compaction-tls/tls.key") -}}
{{- end -}}
{{- if .Values.chatTemplate -}}
{{- $_ := set $own "chat_template" "/etc/compaction/chat_template.jinja" -}}
{{- end -}}
{{- range $key, $value := .Values.config -}}
{{- $_ := set $own $key $value -}}
{{- end -}}
{{- /* As JSON, because YAML libraries disagree on which strings need quotes. */ -}}
config.yaml: |
  {{- toPrettyJson $own | nindent 2 }}
{{- with .Values.chatTemplate }}
{{- /* Quoted, because one changed newline would change every prompt. */}}
chat_template.jinja: {{ toJson . }}
{{- end }}
{{- end -}}

{{/* The pods' own numbers, because the SDK builds a rollout's base URL from those. */}}
{{- define "compaction.servicePorts" -}}
- {name: grpc, port: {{ int .Values.ports.grpc }}, appProtocol: {{ ternary "tls" "grpc" (ne .Values.tls.existingSecret "") }}}
- {name: http, port: {{ int .Values.ports.http }}, appProtocol: {{ ternary "https" "http" (ne .Values.tls.existingSecret "") }}}
{{- end -}}
