{{- if .Values.telemetry.enabled }}
{{- $flags := dict "max-connection-age" (int .Values.maxConnectionAge) }}
{{- $telemetry := dict "root" . "name" "telemetry" "values" .Values.telemetry "image" .Values.image "ports" (dict "grpc" 7401) }}

{{- if eq .Values.clickhouse.mode "embedded" }}
{{- $_ := set $flags "data-dir" "/data" }}
{{- $_ := set $telemetry "data" "/data" }}
{{- include "rolltap.claim" $telemetry }}
{{- else }}
{{- $_ := set $telemetry "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" 0) }}
{{- end }}

{{- if eq .Values.clickhouse.mode "single" }}
{{- $tls := .Values.tls }}
{{- $url := printf "%s://%s-clickhouse:%s/rolltap" (empty $tls.existingSecret | ternary "http" "https") .Release.Name (include "rolltap.clickhousePort" .) }}
{{- $flags = merge $flags (dict "clickhouse" $url "clickhouse-user" "rolltap") }}
{{- if $tls.existingSecret }}
{{- $flags = merge $flags (dict "clickhouse-ca-file" "/etc/rolltap/tls/ca.crt" "clickhouse-server-name" (include "rolltap.serverName" .)) }}
{{- $_ := set $flags "clickhouse-cert-file" (and $tls.mutual "/etc/rolltap/tls/tls.crt") }}
{{- $_ := set $flags "clickhouse-key-file" (and $tls.mutual "/etc/rolltap/tls/tls.key") }}
{{- end }}
{{- $_ := set $telemetry "secretEnv" (list (list "ROLLTAP_CLICKHOUSE_PASSWORD" (include "rolltap.secretName" .) "clickhouse-password")) }}
{{- else if eq .Values.clickhouse.mode "external" }}
{{- $server := .Values.clickhouse.external }}
{{- $flags = merge $flags (dict "clickhouse" $server.url "clickhouse-user" $server.user "cluster" $server.cluster) }}
{{- with $server.existingSecret }}
{{- $_ := set $telemetry "secretEnv" (list (list "ROLLTAP_CLICKHOUSE_PASSWORD" . "password")) }}
{{- end }}
{{- with $server.tlsSecret }}
{{- $_ := set $telemetry "secrets" (dict "clickhouse" .) }}
{{- $_ := set $flags "clickhouse-ca-file" "/etc/rolltap/clickhouse/ca.crt" }}
{{- $_ := set $flags "clickhouse-cert-file" (and $server.mutual "/etc/rolltap/clickhouse/tls.crt") }}
{{- $_ := set $flags "clickhouse-key-file" (and $server.mutual "/etc/rolltap/clickhouse/tls.key") }}
{{- end }}
{{- end }}
{{- $_ := set $telemetry "flags" $flags }}

{{- include "rolltap.ownDeployment" $telemetry }}
{{- include "rolltap.service" $telemetry }}
{{- include "rolltap.scaling" $telemetry }}
{{- end }}
