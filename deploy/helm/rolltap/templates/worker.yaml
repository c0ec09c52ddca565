{{- $values := .Values.workers.rolltap }}
{{- if $values.enabled }}
{{- /* With a GPU, `auto` would hide a missing driver by running on the CPU. */}}
{{- $flags := dict "model" .Values.model.name "device" (and $values.gpus "cuda") }}
{{- $_ := set $flags "telemetry" (and .Values.telemetry.enabled (print .Release.Name "-telemetry:7401")) }}
{{- /* The engines call their first weights `default`, and only a worker on the same version scores their rollouts. */}}
{{- $_ := set $flags "weight-version" (and (or .Values.workers.sglang.enabled .Values.workers.vllm.enabled) "default") }}

{{- $worker := dict "root" . "name" "worker" "values" $values "image" $values.image "rollingUpdate" $values.rollingUpdate }}
{{- $worker = merge $worker (dict "model" true "headless" true "ports" (dict "grpc" 7410) "flags" $flags) }}

{{- include "rolltap.ownDeployment" $worker }}
{{- include "rolltap.service" $worker }}
{{- include "rolltap.scaling" $worker }}
{{- end }}
