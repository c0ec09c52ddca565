{{- $values := .Values.workers.rolltap }}
{{- if $values.enabled }}
{{- $backend := include "rolltap.backend" $values }}
{{- /* With a GPU, `auto` would hide a missing driver by running on the CPU. */}}
{{- $flags := dict "model" .Values.model.name "backend" $backend "device" (and $values.gpus "cuda") }}
{{- $_ := set $flags "telemetry" (and .Values.telemetry.enabled (print .Release.Name "-telemetry:7401")) }}
{{- /* The engines call their first weights `default`, and only a worker on the same version scores their rollouts. */}}
{{- $_ := set $flags "weight-version" (and (or .Values.workers.sglang.enabled .Values.workers.vllm.enabled) "default") }}

{{- $options := deepCopy $values.backendOptions }}
{{- with get (dict "vllm" "tensor_parallel_size" "sglang" "tp_size") $backend }}
{{- $options = merge $options (dict . (max 1 $values.gpus)) }}
{{- end }}
{{- $args := list }}
{{- range $key, $value := $options }}
{{- $args = append $args (printf "--backend-option=%s=%s" $key (toJson $value)) }}
{{- end }}

{{- $worker := dict "root" . "name" "worker" "values" $values "image" $values.image "rollingUpdate" $values.rollingUpdate }}
{{- $worker = merge $worker (dict "model" true "headless" true "ports" (dict "grpc" 7410) "flags" $flags "args" $args) }}
{{- $_ := set $worker "engine" (ne $backend "torch") }}
{{- /* An update stages the new weights, and keeps the old ones to go back to. The engines' backends hold both in /tmp. */}}
{{- $copies := $worker.engine | ternary (dict "inMemory" 1 "onDisk" 2) (dict "inMemory" 2 "onDisk" 0) }}
{{- $_ := set $worker "requests" (include "rolltap.workerRequests" (merge $copies $worker) | fromYaml) }}

{{- include "rolltap.ownDeployment" $worker }}
{{- include "rolltap.service" $worker }}
{{- include "rolltap.scaling" $worker }}
{{- end }}
