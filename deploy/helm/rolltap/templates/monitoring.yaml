{{- $metrics := dict "root" . "name" "metrics" }}
# A Service of its own, so that a load balancer in front of the router does not publish metrics. Only pods with a port
# of this name are scraped.
apiVersion: v1
kind: Service
metadata:
  {{- include "rolltap.metadata" $metrics | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rolltap
    app.kubernetes.io/instance: {{ quote .Release.Name }}
  ports:
    - { name: metrics, port: 7490, targetPort: metrics }
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rolltap.metadata" $metrics | nindent 2 }}
    {{- range $key, $value := .Values.serviceMonitor.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "rolltap.selector" $metrics | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/component]
  endpoints:
    - { port: metrics, interval: {{ .Values.serviceMonitor.interval }} }
{{- end }}
