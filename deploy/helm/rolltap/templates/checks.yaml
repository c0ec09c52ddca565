{{- /* What values.schema.json cannot say, or cannot say clearly. */}}
{{- if gt (len .Release.Name) 52 }}
{{- fail "the release's name may have at most 52 characters, as it starts the names of Services" }}
{{- end }}
{{- $workers := .Values.workers }}
{{- $_ := required "set model.name to a Hugging Face name, or to a folder under /models" .Values.model.name }}
{{- $_ := required "set image.repository: build the `services` target of deploy/Dockerfile, and push it" .Values.image.repository }}
{{- if $workers.rolltap.enabled }}
{{- $backend := include "rolltap.backend" $workers.rolltap }}
{{- $target := eq $backend "torch" | ternary "worker" $backend }}
{{- $_ := required (printf "set workers.rolltap.image.repository: build the `%s` target of deploy/Dockerfile, and push it" $target) $workers.rolltap.image.repository }}
{{- if and (eq $backend "torch") (gt (int $workers.rolltap.gpus) 1) }}
{{- fail "the torch backend uses one GPU: add replicas, or set workers.rolltap.backend to vllm or sglang" }}
{{- end }}
{{- if and (ne $backend "torch") (not $workers.rolltap.gpus) }}
{{- fail (printf "the %s image needs a GPU: set workers.rolltap.gpus, or workers.rolltap.backend to torch" $backend) }}
{{- end }}
{{- end }}

{{- if include "rolltap.several" .Values.router }}
{{- if eq .Values.valkey.mode "embedded" }}
{{- fail "several routers, or autoscaling, cannot share the embedded session store: set valkey.mode to single or external" }}
{{- end }}
{{- if ne .Values.router.persistence.accessMode "ReadWriteMany" }}
{{- fail "several routers share a folder for sessions' arrays: set router.persistence.accessMode to ReadWriteMany, with a storageClass or existingClaim that allows it" }}
{{- end }}
{{- end }}
{{- if and .Values.telemetry.enabled (include "rolltap.several" .Values.telemetry) (eq .Values.clickhouse.mode "embedded") }}
{{- fail "several telemetry replicas, or autoscaling, cannot share the embedded ClickHouse: set clickhouse.mode to single or external" }}
{{- end }}

{{- $clickhouse := .Values.clickhouse.external }}
{{- if ne (eq .Values.clickhouse.mode "external") (ne $clickhouse.url "") }}
{{- fail "clickhouse.mode=external and clickhouse.external.url go together" }}
{{- end }}
{{- if contains "@" $clickhouse.url }}
{{- fail "keep the login out of clickhouse.external.url: set clickhouse.external.user and clickhouse.external.existingSecret" }}
{{- end }}
{{- if and $clickhouse.mutual (not $clickhouse.tlsSecret) }}
{{- fail "clickhouse.external.mutual needs clickhouse.external.tlsSecret" }}
{{- end }}
{{- if ne (eq .Values.valkey.mode "external") (ne .Values.valkey.external.existingSecret "") }}
{{- fail "valkey.mode=external and valkey.external.existingSecret go together" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.existingSecret) }}
{{- fail "tls.mutual needs tls.existingSecret" }}
{{- end }}

{{- range $engine, $values := omit $workers "rolltap" }}
{{- if pick $values "backend" "backendOptions" }}
{{- fail (printf "workers.%s is a stock server, which takes args: backend and backendOptions are for workers.rolltap" $engine) }}
{{- end }}
{{- end }}

{{- $components := dict "router" .Values.router "telemetry" .Values.telemetry "ui" .Values.ui }}
{{- range $engine, $values := $workers }}
{{- $_ := set $components (print "workers." $engine) $values }}
{{- end }}
{{- range $path, $values := $components }}
{{- if and ($values.autoscaling).enabled (not $values.autoscaling.metrics) }}
{{- fail (printf "%s.autoscaling needs metrics to scale by" $path) }}
{{- end }}
{{- range $values.args }}
{{- $flag := regexFind "^--[a-z-]+" . }}
{{- if has $flag (list "--token" "--admin-token" "--engine-token" "--api-key" "--admin-api-key" "--hf-token" "--clickhouse-password" "--store") }}
{{- fail (printf "%s.args has %s, but arguments are not secret: use a Secret, as values.yaml shows" $path $flag) }}
{{- end }}
{{- if has $flag (list "--host" "--port" "--http-port" "--health-port" "--metrics-port" "--stop-seconds" "--data-dir" "--worker" "--clickhouse" "--backend") }}
{{- fail (printf "%s.args has %s, which the chart sets: see values.yaml" $path $flag) }}
{{- end }}
{{- end }}
{{- end }}
