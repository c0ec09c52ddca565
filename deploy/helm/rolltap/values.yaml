# See docs/operate/kubernetes.md.

# The `services` target of deploy/Dockerfile. Required. The tag is the chart's appVersion by default.
image: { repository: "", tag: "" }
imagePullPolicy: IfNotPresent
imagePullSecrets: []
serviceAccountName: ""

model:
  name: "" # Required: a Hugging Face name, or a folder under /models.
  sizeGi: 16 # The size of its weights, from which workers' requests follow. 16 fits 8B parameters in bfloat16.
  existingClaim: "" # Mounted read-only at /models in routers and workers, for models and checkpoints.
  tokenSecret: "" # A Secret whose key `token` becomes HF_TOKEN.

auth:
  enabled: true
  # A Secret with the keys token and admin-token and, where they are used, engine-token, clickhouse-password and
  # valkey-password. Without one, the chart makes them once and keeps them over upgrades.
  existingSecret: ""

tls:
  existingSecret: "" # A Secret with tls.crt, tls.key and ca.crt. It turns TLS on between all of the chart's pods.
  mutual: false
  serverName: "" # A name in the certificate, which services check when they call each other. By default, the release's.

stopSeconds: 30 # For work under way when a pod stops. Grace periods follow from it.
maxConnectionAge: 300 # Seconds until a client reconnects, and so may reach a new replica.
logs: { format: json, level: info }
otlpEndpoint: ""

router:
  replicas: 1 # More need Valkey, and a ReadWriteMany volume.
  autoscaling: &autoscaling
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metrics:
      - type: Resource
        resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
    behavior: {}
  maxUnavailable: 1 # The disruption budget, where there may be several replicas.
  extraWorkers: [] # URLs of workers outside the chart.
  service: { type: ClusterIP, annotations: {} }
  persistence: { size: 20Gi, storageClass: "", accessMode: ReadWriteOnce, existingClaim: "" }
  resources:
    requests: { cpu: "1", memory: 2Gi }
    limits: { memory: 8Gi }
  startupSeconds: 600
  args: [] # Such as --policy=least_loaded.
  # Every component also takes env, volumes, volumeMounts, podAnnotations, podLabels, podSecurityContext,
  # nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName and runtimeClassName.

telemetry:
  enabled: true
  replicas: 1 # More need a ClickHouse server.
  autoscaling: *autoscaling
  maxUnavailable: 1
  service: { type: ClusterIP, annotations: {} }
  persistence: { size: 100Gi, storageClass: "", accessMode: ReadWriteOnce, existingClaim: "" } # when embedded
  resources:
    requests: { cpu: "1", memory: 2Gi }
    limits: { memory: 8Gi }
  startupSeconds: 600
  args: []

# The web UI, which runs only with the telemetry service. Visitors sign in with either token.
ui:
  enabled: true
  replicas: 1
  service: { type: ClusterIP, annotations: {} }
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 2Gi }
  startupSeconds: 300
  args: [] # Such as --model=NAME, whose tokenizer spells a token's candidates.

# Any mix of the three serves one model. `sglang` and `vllm` are the engines' stock servers.
workers:
  rolltap:
    enabled: true
    backend: auto # vllm, sglang or torch. auto is vllm with GPUs, and torch without.
    backendOptions: {} # The engine's own arguments, such as { quantization: fp8 }.
    image: { repository: "", tag: "" } # Required: the backend's target of deploy/Dockerfile, which for torch is `worker`.
    <<: &worker
      replicas: 1
      gpus: 1 # nvidia.com/gpu for each pod. SGLang and vLLM take it as their tensor parallelism.
      autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 8, metrics: [], behavior: {} }
      maxUnavailable: 1
      rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # An upgrade needs no spare GPU.
      resources: {} # A request that is left out follows from gpus and model.sizeGi.
      sharedMemory: 8Gi
      startupSeconds: 3600 # To download and load the model, and to compile its kernels.
      args: []
  sglang:
    enabled: false
    image: { repository: lmsysorg/sglang, tag: v1.0.1 }
    <<: *worker
  vllm:
    enabled: false
    image: { repository: vllm/vllm-openai, tag: v0.36.0 }
    <<: *worker

clickhouse:
  mode: embedded # In the telemetry pod. Or `single` for one server of the chart's, or `external`.
  external:
    url: "" # http[s]://HOST[:PORT][/DATABASE]
    user: default
    existingSecret: "" # A Secret with the key `password`.
    tlsSecret: "" # A Secret with ca.crt and, if `mutual`, tls.crt and tls.key.
    mutual: false
    cluster: ""
  image: { repository: clickhouse/clickhouse-server, tag: "25.8" }
  persistence: { size: 200Gi, storageClass: "", accessMode: ReadWriteOnce, existingClaim: "" }
  resources:
    requests: { cpu: "2", memory: 8Gi }
    limits: { memory: 16Gi }
  startupSeconds: 600

valkey:
  mode: embedded # SQLite in the router's pod. Or `single` for one server of the chart's, or `external`.
  external:
    existingSecret: "" # A Secret whose key `url` is the router's --store.
    tlsSecret: "" # Mounted at /etc/rolltap/valkey, for the URL's ssl_* options.
  image: { repository: valkey/valkey, tag: "9.0" }
  maxMemory: 3gb # Past this it refuses new turns. Keep it well below the memory limit.
  persistence: { size: 20Gi, storageClass: "", accessMode: ReadWriteOnce, existingClaim: "" }
  resources:
    requests: { cpu: 500m, memory: 4Gi }
    limits: { memory: 6Gi }
  startupSeconds: 600

networkPolicy:
  enabled: true
  # NetworkPolicy peers. An empty list admits nobody.
  clients: [{ podSelector: {} }] # Who may call the router, the telemetry service and the UI: this namespace.
  monitoring: [{ namespaceSelector: {} }] # Who may read metrics: any pod.

serviceMonitor:
  enabled: false # Needs the Prometheus Operator.
  interval: 15s
  labels: {}
