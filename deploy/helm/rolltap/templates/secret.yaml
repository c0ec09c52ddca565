{{- if not .Values.auth.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "rolltap.secretName" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rolltap.metadata" (dict "root" . "name" "auth") | nindent 2 }}
data:
  {{- range list "token" "admin-token" "engine-token" "clickhouse-password" "valkey-password" }}
  {{ . }}: {{ get $before . | default (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
{{- end }}
