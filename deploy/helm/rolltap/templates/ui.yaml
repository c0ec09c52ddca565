{{- if and .Values.ui.enabled .Values.telemetry.enabled }}
{{- $flags := dict "telemetry" (print .Release.Name "-telemetry:7401") "max-connection-age" (int .Values.maxConnectionAge) }}
{{- $ui := dict "root" . "name" "ui" "values" .Values.ui "image" .Values.image "ports" (dict "http" 7470) "flags" $flags }}
{{- $_ := set $ui "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" 0) }}

{{- include "rolltap.ownDeployment" $ui }}
{{- include "rolltap.service" $ui }}
{{- end }}
