{{- if and .Values.telemetry.enabled (eq .Values.clickhouse.mode "single") }}
{{- $values := .Values.clickhouse }}
{{- $tls := .Values.tls }}
{{- $server := dict "root" . "name" "clickhouse" "values" $values "image" $values.image "user" 101 "graceSeconds" 60 }}
{{- $server = merge $server (dict "ports" (dict "http" (include "rolltap.clickhousePort" .)) "data" "/var/lib/clickhouse") }}
{{- /* The image's entry point writes the user to users.d at each start. */}}
{{- $_ := set $server "scratch" (dict "logs" "/var/log/clickhouse-server" "users" "/etc/clickhouse-server/users.d") }}

{{- if $tls.existingSecret }}
{{- $_ := set $server "configFile" "/etc/clickhouse-server/config.d/tls.xml" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rolltap.metadata" $server | nindent 2 }}
data:
  tls.xml: |
    <clickhouse>
      <https_port>8443</https_port>
      <tcp_port_secure>9440</tcp_port_secure>
      {{- range list "http" "tcp" "mysql" "postgresql" "interserver_http" }}
      <{{ . }}_port remove="remove"/>
      {{- end }}
      <openSSL>
        <server>
          <certificateFile>/etc/rolltap/tls/tls.crt</certificateFile>
          <privateKeyFile>/etc/rolltap/tls/tls.key</privateKeyFile>
          <caConfig>/etc/rolltap/tls/ca.crt</caConfig>
          <loadDefaultCAFile>false</loadDefaultCAFile>
          <verificationMode>{{ $tls.mutual | ternary "strict" "none" }}</verificationMode>
        </server>
      </openSSL>
    </clickhouse>
{{- end }}

{{- include "rolltap.deployment" $server }}
            - { name: CLICKHOUSE_USER, value: rolltap }
            {{- include "rolltap.secretEnv" (list "CLICKHOUSE_PASSWORD" (include "rolltap.secretName" .) "clickhouse-password") | nindent 12 }}
          {{- $ping := include "rolltap.httpProbe" (list "/ping" $tls.existingSecret $tls.mutual) }}
          {{- include "rolltap.probes" (dict "values" $values "started" $ping "ready" $ping "alive" $ping) | nindent 10 }}
{{- include "rolltap.service" $server }}
{{- include "rolltap.claim" $server }}
{{- end }}
