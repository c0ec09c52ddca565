{{- if and .Values.telemetry.enabled (eq .Values.clickhouse.mode "single") }}
{{- $values := .Values.clickhouse }}
{{- $server := dict "root" . "name" "clickhouse" "values" $values "image" $values.image "user" 101 "graceSeconds" 60 }}
{{- $server = merge $server (dict "ports" (dict "http" 8123) "data" "/var/lib/clickhouse") }}
{{- /* The image's entry point writes the user to users.d at each start. */}}
{{- $_ := set $server "scratch" (dict "logs" "/var/log/clickhouse-server" "users" "/etc/clickhouse-server/users.d") }}

{{- include "rolltap.deployment" $server }}
            - { name: CLICKHOUSE_USER, value: rolltap }
            {{- include "rolltap.secretEnv" (list "CLICKHOUSE_PASSWORD" (include "rolltap.secretName" .) "clickhouse-password") | nindent 12 }}
          {{- $ping := "httpGet: { port: http, path: /ping }" }}
          {{- include "rolltap.probes" (dict "values" $values "started" $ping "ready" $ping "alive" $ping) | nindent 10 }}
{{- include "rolltap.service" $server }}
{{- include "rolltap.claim" $server }}
{{- end }}
