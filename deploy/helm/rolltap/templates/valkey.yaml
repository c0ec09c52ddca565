{{- if eq .Values.valkey.mode "single" }}
{{- $values := .Values.valkey }}
{{- $tls := .Values.tls }}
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
              {{- if $tls.existingSecret }}
              port 0
              tls-port 6379
              tls-cert-file /etc/rolltap/tls/tls.crt
              tls-key-file /etc/rolltap/tls/tls.key
              tls-ca-cert-file /etc/rolltap/tls/ca.crt
              tls-auth-clients {{ $tls.mutual | ternary "yes" "no" }}
              {{- end }}
              END
          {{- $client := "valkey-cli -h 127.0.0.1" }}
          {{- if $tls.existingSecret }}
          {{- /* It calls its own pod, whose address the certificate does not name. */}}
          {{- $client = print $client " --tls --insecure --cert /etc/rolltap/tls/tls.crt --key /etc/rolltap/tls/tls.key" }}
          {{- end }}
          {{- $ping := printf `exec: { command: [sh, -c, "%s ping | grep -q PONG"] }` $client }}
          {{- include "rolltap.probes" (dict "values" $values "started" $ping "ready" $ping "alive" "tcpSocket: { port: valkey }") | nindent 10 }}
{{- include "rolltap.service" $server }}
{{- include "rolltap.claim" $server }}
{{- end }}
