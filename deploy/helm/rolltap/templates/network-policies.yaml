{{- /* Takes a component, its `ports`, the components that are its `callers`, and whether it is `public` and `own`. */}}
{{- define "rolltap.networkPolicy" }}
{{- $policy := .root.Values.networkPolicy }}
{{- $peers := .public | default false | ternary $policy.clients list }}
{{- range .callers }}
{{- $labels := include "rolltap.selector" (dict "root" $.root "name" .) | fromYaml }}
{{- $peers = append $peers (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rolltap.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would admit everyone.
  ingress:
    {{- if $peers }}
    - from: {{ toJson $peers }}
      ports:
        {{- range .ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- if and .own $policy.monitoring }}
    - from: {{ toJson $policy.monitoring }}
      ports: [{ port: 7490 }]
    {{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- include "rolltap.networkPolicy" (dict "root" . "name" "router" "ports" (list 7400 7480) "own" true "public" true) }}
{{- if .Values.telemetry.enabled }}
{{- include "rolltap.networkPolicy" (dict "root" . "name" "telemetry" "ports" (list 7401) "own" true "public" true "callers" (list "router" "worker" "ui")) }}
{{- if .Values.ui.enabled }}
{{- include "rolltap.networkPolicy" (dict "root" . "name" "ui" "ports" (list 7470) "own" true "public" true) }}
{{- end }}
{{- if eq .Values.clickhouse.mode "single" }}
{{- include "rolltap.networkPolicy" (dict "root" . "name" "clickhouse" "ports" (list (include "rolltap.clickhousePort" .)) "callers" (list "telemetry")) }}
{{- end }}
{{- end }}
{{- if eq .Values.valkey.mode "single" }}
{{- include "rolltap.networkPolicy" (dict "root" . "name" "valkey" "ports" (list 6379) "callers" (list "router")) }}
{{- end }}
{{- range $engine, $values := .Values.workers }}
{{- if $values.enabled }}
{{- $own := eq $engine "rolltap" }}
{{- include "rolltap.networkPolicy" (dict "root" $ "name" (include "rolltap.workerName" $engine) "ports" (list (ternary 7410 8000 $own)) "own" $own "callers" (list "router")) }}
{{- end }}
{{- end }}
{{- end }}
