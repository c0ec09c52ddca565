{{- $secret := include "rolltap.secretName" . }}
{{- $workers := .Values.router.extraWorkers }}
{{- $s := empty .Values.tls.existingSecret | ternary "" "s" }}
{{- range $engine, $values := .Values.workers }}
{{- if $values.enabled }}
{{- $form := eq $engine "rolltap" | ternary "dns+grpc://%s-%s:7410" (print "dns+http" $s "://%s-%s:8000") }}
{{- $workers = append $workers (printf $form $.Release.Name (include "rolltap.workerName" $engine)) }}
{{- end }}
{{- end }}

{{- $flags := dict "model" .Values.model.name "worker" (join " " $workers) "http-port" 7480 "data-dir" "/data" }}
{{- $_ := set $flags "max-connection-age" (int .Values.maxConnectionAge) }}
{{- $_ := set $flags "telemetry" (and .Values.telemetry.enabled (print .Release.Name "-telemetry:7401")) }}
{{- $secretEnv := list }}
{{- $secrets := dict }}
{{- if and .Values.auth.enabled (or .Values.workers.sglang.enabled .Values.workers.vllm.enabled) }}
{{- $secretEnv = append $secretEnv (list "ROLLTAP_ENGINE_TOKEN" $secret "engine-token") }}
{{- end }}
{{- if eq .Values.valkey.mode "single" }}
{{- $secretEnv = append $secretEnv (list "VALKEY_PASSWORD" $secret "valkey-password") }}
{{- $query := and $s (print "?ssl_server_name=" (include "rolltap.serverName" .)) }}
{{- $_ := set $flags "store" (printf "redis%s://:$(VALKEY_PASSWORD)@%s-valkey:6379/0%s" $s .Release.Name $query) }}
{{- else if eq .Values.valkey.mode "external" }}
{{- $secretEnv = append $secretEnv (list "ROLLTAP_STORE" .Values.valkey.external.existingSecret "url") }}
{{- $_ := set $secrets "valkey" .Values.valkey.external.tlsSecret }}
{{- end }}

{{- $router := dict "root" . "name" "router" "values" .Values.router "image" .Values.image "model" true "data" "/data" }}
{{- $router = merge $router (dict "ports" (dict "grpc" 7400 "http" 7480) "flags" $flags "secretEnv" $secretEnv "secrets" $secrets) }}
{{- if and (ne .Values.valkey.mode "embedded") (eq .Values.router.persistence.accessMode "ReadWriteMany") }}
{{- $_ := set $router "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" 0) }}
{{- end }}

{{- include "rolltap.ownDeployment" $router }}
{{- include "rolltap.service" $router }}
{{- include "rolltap.claim" $router }}
{{- include "rolltap.scaling" $router }}
