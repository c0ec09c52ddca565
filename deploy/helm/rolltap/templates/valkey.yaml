{{- if eq .Values.valkey.mode "single" }}
{{- $values := .Values.valkey }}
{{- $server := dict "root" . "name" "valkey" "values" $values "image" $values.image "user" 999 "graceSeconds" 30 }}
{{- $server = merge $server (dict "ports" (dict "valkey" 6379) "data" "/data") }}

{{- include "rolltap.deployment" $server }}
            {{- include "rolltap.secretEnv" (list "REDISCLI_AUTH" (include "rolltap.secretName" .) "valkey-password") | nindent 12 }}
          # Settings go through standard input, so that the password is in no command line.
          command:
            - sh
            - -c
            - |
              exec valkey-server - <<END
              bind 0.0.0.0
              dir /data
              save ""
              appendonly yes
              appendfsync always
              maxmemory {{ $values.maxMemory }}
              maxmemory-policy noeviction
              requirepass "$REDISCLI_AUTH"
              END
          {{- $ping := `exec: { command: [sh, -c, "valkey-cli -h 127.0.0.1 ping | grep -q PONG"] }` }}
          {{- include "rolltap.probes" (dict "values" $values "started" $ping "ready" $ping "alive" "tcpSocket: { port: valkey }") | nindent 10 }}
{{- include "rolltap.service" $server }}
{{- include "rolltap.claim" $server }}
{{- end }}
