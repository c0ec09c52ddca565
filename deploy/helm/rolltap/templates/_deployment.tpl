{{/*
A Deployment with one container, which ends within `env`. The caller adds variables, the command and the probes.
Besides a component it takes:
  user, image, graceSeconds
  ports          a dict from name to number
  own            whether it is one of rolltap's services
  model          whether it reads the model
  engine         whether it runs SGLang or vLLM
  requests       the resources that it requests, where its values name none
  configFile     where the one file of its ConfigMap is mounted, if it has one
  data           where its claim is mounted, if it has one
  scratch        a dict from name to path, of more folders that it writes to
  secrets        a dict from folder under /etc/rolltap to Secret, or to nothing
  rollingUpdate  without it, the old pod stops before the new one starts
*/}}
{{- define "rolltap.deployment" }}
{{- $all := .root.Values }}
{{- $scratch := merge (dict "tmp" "/tmp" "cache" "/cache") (.scratch | default dict) }}
{{- $secrets := merge (dict "tls" $all.tls.existingSecret) (.secrets | default dict) }}
{{- $models := and .model $all.model.existingClaim }}
{{- $resources := deepCopy .values.resources }}
{{- range $name, $amount := .requests }}
{{- /* Kubernetes makes a lone limit the request, and would refuse a request above the limit. */}}
{{- if not (hasKey ($resources.limits | default dict) $name) }}
{{- $resources = merge $resources (dict "requests" (dict $name $amount)) }}
{{- end }}
{{- end }}
{{- with .values.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .)) }}
{{- end }}
{{- $security := dict "runAsNonRoot" true "runAsUser" .user "runAsGroup" .user "fsGroup" .user }}
{{- $_ := set $security "fsGroupChangePolicy" "OnRootMismatch" }}
{{- $_ := set $security "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $key, $value := .values.podSecurityContext }}
{{- $_ := set $security $key $value }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rolltap.metadata" . | nindent 2 }}
spec:
  {{- if not (.values.autoscaling).enabled }}
  replicas: {{ dig "replicas" 1 .values }}
  {{- end }}
  progressDeadlineSeconds: {{ add .values.startupSeconds 600 }}
  strategy:
    {{- with .rollingUpdate }}
    type: RollingUpdate
    rollingUpdate: {{ toJson . }}
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "rolltap.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rolltap.selector" . | nindent 8 }}
        {{- range $key, $value := .values.podLabels }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
      {{- with .values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      # Links would set variables such as ROLLTAP_PORT and VLLM_PORT from the names of Services.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ .graceSeconds }}
      securityContext: {{ toJson $security }}
      {{- $scheduling := pick .values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
      {{- range $key, $value := merge $scheduling (pick $all "imagePullSecrets" "serviceAccountName") }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      volumes:
        {{- range $name, $_ := $scratch }}
        - { name: {{ $name }}, emptyDir: {} }
        {{- end }}
        {{- with .values.sharedMemory }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ quote . }} } }
        {{- end }}
        {{- if .data }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ .values.persistence.existingClaim | default (include "rolltap.name" .) | quote }}
        {{- end }}
        {{- if .configFile }}
        - { name: config, configMap: { name: {{ include "rolltap.name" . }} } }
        {{- end }}
        {{- with $models }}
        - { name: models, persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true } }
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - { name: {{ $name }}, secret: { secretName: {{ quote $secret }}, defaultMode: 288 } } # 0440
        {{- end }}
        {{- end }}
        {{- range .values.volumes }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: {{ .name }}
          image: {{ print .image.repository ":" (.image.tag | default .root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $all.imagePullPolicy }}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            # SGLang and vLLM compile kernels, not all of them under HOME.
            readOnlyRootFilesystem: {{ not .engine }}
          ports:
            {{- range $name, $port := .ports }}
            - { name: {{ $name }}, containerPort: {{ $port }} }
            {{- end }}
            {{- if .own }}
            - { name: health, containerPort: 7402 }
            - { name: metrics, containerPort: 7490 }
            {{- end }}
          volumeMounts:
            {{- range $name, $path := $scratch }}
            - { name: {{ $name }}, mountPath: {{ $path }} }
            {{- end }}
            {{- if .values.sharedMemory }}
            - { name: shm, mountPath: /dev/shm }
            {{- end }}
            {{- with .data }}
            - { name: data, mountPath: {{ . }} }
            {{- end }}
            {{- with .configFile }}
            - { name: config, mountPath: {{ . }}, subPath: {{ base . }}, readOnly: true }
            {{- end }}
            {{- if $models }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /etc/rolltap/{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
            {{- range .values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
          env:
            - { name: HOME, value: /cache }
            {{- if .model }}
            - { name: USER, value: rolltap } # torch looks the user up, and an engine's image has none with this id
            {{- with $all.model.tokenSecret }}
            {{- include "rolltap.secretEnv" (list "HF_TOKEN" . "token") | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- range .values.env }}
            - {{ toJson . }}
            {{- end }}
{{- end }}

{{/* Also takes the actions `started`, `ready` and `alive`. */}}
{{- define "rolltap.probes" -}}
startupProbe: { {{ .started }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: {{ div (add .values.startupSeconds 4) 5 }} }
readinessProbe: { {{ .ready }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3 }
livenessProbe: { {{ .alive }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6 }
{{- end }}

{{/* The Deployment of one of rolltap's services. Also takes `flags`, `args`, and `secretEnv`, a list of arguments for that helper. */}}
{{- define "rolltap.ownDeployment" }}
{{- $all := .root.Values }}
{{- /* A pod behind a Service's address serves on until every node has stopped sending to it. Flushing takes up to 20 s. */}}
{{- $linger := .headless | default false | ternary 0 5 }}
{{- $grace := add $linger $all.stopSeconds 20 5 }}
{{- include "rolltap.deployment" (merge (dict "own" true "user" 10001 "graceSeconds" $grace) .) }}
            {{- if $all.auth.enabled }}
            {{- $secret := include "rolltap.secretName" .root }}
            {{- include "rolltap.secretEnv" (list "ROLLTAP_TOKEN" $secret "token") | nindent 12 }}
            {{- include "rolltap.secretEnv" (list "ROLLTAP_ADMIN_TOKEN" $secret "admin-token") | nindent 12 }}
            {{- end }}
            {{- range .secretEnv }}
            {{- include "rolltap.secretEnv" . | nindent 12 }}
            {{- end }}
            {{- $flags := dict "host" "0.0.0.0" "port" (.ports.grpc | default .ports.http) "health-port" 7402 "metrics-port" 7490 }}
            {{- $flags = merge $flags .flags (dict "stop-seconds" (int $all.stopSeconds | toString)) }}
            {{- $flags = merge $flags (dict "log-format" $all.logs.format "log-level" $all.logs.level "otlp-endpoint" $all.otlpEndpoint) }}
            {{- if $all.tls.existingSecret }}
            {{- $flags = merge $flags (dict "tls-cert" "/etc/rolltap/tls/tls.crt" "tls-key" "/etc/rolltap/tls/tls.key" "tls-ca" "/etc/rolltap/tls/ca.crt") }}
            {{- $_ := set $flags "tls-server-name" (include "rolltap.serverName" .root) }}
            {{- $_ := set $flags "tls-client-ca" (and $all.tls.mutual "/etc/rolltap/tls/ca.crt") }}
            {{- end }}
            {{- $_ := set $flags "allow-unauthenticated" (not $all.auth.enabled) }}
            {{- include "rolltap.flags" $flags | trim | nindent 12 }}
          command: [rolltap, {{ .name }}]
          args: {{ concat (.args | default list) .values.args | default list | toJson }}
          {{- if $linger }}
          lifecycle: { preStop: { sleep: { seconds: {{ $linger }} } } }
          {{- end }}
          {{- $ready := "grpc: { port: 7402 }" }}
          {{- include "rolltap.probes" (dict "values" .values "started" $ready "ready" $ready "alive" "grpc: { port: 7402, service: liveness }") | nindent 10 }}
{{- end }}
