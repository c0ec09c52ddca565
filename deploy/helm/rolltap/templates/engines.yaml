{{- range $name, $values := omit .Values.workers "rolltap" }}
{{- if $values.enabled }}
{{- $engine := dict "root" $ "name" $name "values" $values "image" $values.image "rollingUpdate" $values.rollingUpdate }}
{{- $engine = merge $engine (dict "model" true "headless" true "ports" (dict "http" 8000) "user" 10001 "graceSeconds" (add $.Values.stopSeconds 5)) }}
{{- $args := list "--host" "0.0.0.0" "--port" "8000" "--tensor-parallel-size" (max 1 $values.gpus | toString) }}
{{- $_ := set $engine "engine" true }}
{{- $_ := set $engine "requests" (include "rolltap.workerRequests" (merge (dict "inMemory" 1 "onDisk" 0) $engine) | fromYaml) }}
{{- $secret := include "rolltap.secretName" $ }}
{{- $tls := $.Values.tls }}
{{- if $tls.existingSecret }}
{{- $args = concat $args (list "--ssl-certfile" "/etc/rolltap/tls/tls.crt" "--ssl-keyfile" "/etc/rolltap/tls/tls.key") }}
{{- end }}
{{- /* SGLang cannot require a client certificate. Given --ssl-ca-certs, it calls itself at 127.0.0.1, fails the check of the name, and exits. */}}
{{- if and $tls.mutual (eq $name "vllm") }}
{{- $args = concat $args (list "--ssl-ca-certs" "/etc/rolltap/tls/ca.crt" "--ssl-cert-reqs" "2") }}
{{- end }}

{{- include "rolltap.deployment" $engine }}
{{- if eq $name "sglang" }}
          {{- if $.Values.auth.enabled }}
            {{- include "rolltap.secretEnv" (list "ENGINE_TOKEN" $secret "engine-token") | nindent 12 }}
          # SGLang has no variable for these keys, and an argument would show in `ps`.
          command:
            - sh
            - -ec
            - |
              printf 'api-key: "%s"\nadmin-api-key: "%s"\n' "$ENGINE_TOKEN" "$ENGINE_TOKEN" > /tmp/sglang.yaml
              exec python3 -m sglang.launch_server --config /tmp/sglang.yaml "$@"
            - sglang
          {{- else }}
          command: [python3, -m, sglang.launch_server]
          {{- end }}
          args: {{ concat (list "--model-path" $.Values.model.name "--incremental-streaming-output") $args $values.args | toJson }}
          # A paused server fails /ready. If that took it out of the Service, the router could not resume it.
          {{- $listens := "tcpSocket: { port: http }" }}
          {{- include "rolltap.probes" (dict "values" $values "started" (include "rolltap.httpProbe" (list "/ready" $tls.existingSecret false)) "ready" $listens "alive" $listens) | nindent 10 }}
{{- else }}
            - { name: VLLM_SERVER_DEV_MODE, value: "1" }
            {{- if $.Values.auth.enabled }}
            {{- include "rolltap.secretEnv" (list "VLLM_API_KEY" $secret "engine-token") | nindent 12 }}
            {{- end }}
          command: [vllm, serve]
          args: {{ concat (list $.Values.model.name "--enable-scale-out" "--max-logprobs" "129" "--enable-prompt-tokens-details") $args $values.args | toJson }}
          {{- $health := include "rolltap.httpProbe" (list "/health" $tls.existingSecret $tls.mutual) }}
          {{- include "rolltap.probes" (dict "values" $values "started" $health "ready" $health "alive" $health) | nindent 10 }}
{{- end }}
{{- include "rolltap.service" $engine }}
{{- include "rolltap.scaling" $engine }}
{{- end }}
{{- end }}
