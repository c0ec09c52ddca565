{{/* Unless they say otherwise, helpers take a component: (dict "root" $ "name" NAME "values" ITS_VALUES). */}}

{{- define "rolltap.name" -}}
{{ .root.Release.Name }}-{{ .name }}
{{- end }}

{{- define "rolltap.selector" -}}
app.kubernetes.io/name: rolltap
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{- define "rolltap.metadata" -}}
name: {{ include "rolltap.name" . }}
namespace: {{ quote .root.Release.Namespace }}
labels:
  {{- include "rolltap.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote .root.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* Takes an engine's key under `workers`, and gives its component's name. */}}
{{- define "rolltap.workerName" -}}
{{ eq . "rolltap" | ternary "worker" . }}
{{- end }}

{{/* Takes a component's values. Not empty if it may have several replicas. */}}
{{- define "rolltap.several" -}}
{{ if or (.autoscaling).enabled (gt (int .replicas) 1) }}true{{ end }}
{{- end }}

{{/* Takes the values of rolltap's workers. */}}
{{- define "rolltap.backend" -}}
{{ if ne .backend "auto" }}{{ .backend }}{{ else if .gpus }}vllm{{ else }}torch{{ end }}
{{- end }}

{{/* What a worker's pod requests. Also takes `inMemory` and `onDisk`, the copies of the weights that it may hold there. */}}
{{- define "rolltap.workerRequests" -}}
{{- $model := .root.Values.model }}
{{- $ranks := max 1 .values.gpus }}
{{- $downloads := hasPrefix "/" $model.name | ternary 0 1 }}
{{- /* Without a GPU, the weights themselves are in memory, as float32. */}}
{{- $inMemory := add .inMemory (empty .values.gpus | ternary 2 0) }}
cpu: {{ add 3 $ranks | quote }}
memory: {{ add (mul 8 $ranks) (mul $inMemory $model.sizeGi) }}Gi
ephemeral-storage: {{ add 8 (mul (add $downloads .onDisk) $model.sizeGi) }}Gi
{{- end }}

{{/* Takes (list PATH TLS MUTUAL). A kubelet has no client certificate, so under mutual TLS it only connects. */}}
{{- define "rolltap.httpProbe" -}}
{{- if index . 2 -}}
tcpSocket: { port: http }
{{- else -}}
httpGet: { port: http, path: {{ index . 0 }}, scheme: {{ empty (index . 1) | ternary "HTTP" "HTTPS" }} }
{{- end }}
{{- end }}

{{/* These take the root. */}}
{{- define "rolltap.serverName" -}}
{{ .Values.tls.serverName | default .Release.Name }}
{{- end }}

{{- define "rolltap.clickhousePort" -}}
{{ empty .Values.tls.existingSecret | ternary 8123 8443 }}
{{- end }}

{{- define "rolltap.secretName" -}}
{{ .Values.auth.existingSecret | default (print .Release.Name "-auth") }}
{{- end }}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "rolltap.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 }} }
{{- end }}

{{/* Takes a dict of flags, and gives the variables of those that have a value. */}}
{{- define "rolltap.flags" -}}
{{- range $flag, $value := . }}
{{- if $value }}
- { name: ROLLTAP_{{ $flag | upper | replace "-" "_" }}, value: {{ quote $value }} }
{{- end }}
{{- end }}
{{- end }}

{{- define "rolltap.claim" -}}
{{- if not .values.persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .values.persistence.accessMode }}]
  {{- with .values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .values.persistence.size }} }
{{- end }}
{{- end }}

{{/* Also takes `ports`, a dict from name to number, and `headless`. */}}
{{- define "rolltap.service" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
  {{- with (.values.service).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ (.values.service).type | default "ClusterIP" }}
  {{- if .headless }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "rolltap.selector" . | nindent 4 }}
  ports:
    {{- range $name, $port := .ports }}
    - { name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }} }
    {{- end }}
{{- end }}

{{- define "rolltap.scaling" -}}
{{- if include "rolltap.several" .values }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rolltap.selector" . | nindent 6 }}
{{- end }}
{{- if .values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "rolltap.name" . }} }
  minReplicas: {{ .values.autoscaling.minReplicas }}
  maxReplicas: {{ .values.autoscaling.maxReplicas }}
  metrics: {{ toJson .values.autoscaling.metrics }}
  {{- with .values.autoscaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
