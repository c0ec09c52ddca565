"""The chart's main variants, as values."""


def values(*layers, **more):
    """The required values, with others merged in."""
    merged = {
        "image": {"repository": "registry.example/rolltap"},
        "workers": {"rolltap": {"image": {"repository": "registry.example/rolltap-worker"}}},
        "model": {"name": "/models/tiny", "existingClaim": "models"},
    }
    for layer in (*layers, more):
        merged = _merge(merged, layer)
    return merged


def _merge(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


ON_CPU = {"workers": {"rolltap": {"gpus": 0, "args": ["--device=cpu", "--kv-cache-mb=16"]}}}
REPLICATED = {
    "router": {"replicas": 2, "persistence": {"accessMode": "ReadWriteMany"}},
    "telemetry": {"replicas": 2},
    "valkey": {"mode": "single"},
    "clickhouse": {"mode": "single"},
}
MUTUAL_TLS = {"tls": {"existingSecret": "tls", "mutual": True}}
ENGINES = {"workers": {"sglang": {"enabled": True, "gpus": 2}, "vllm": {"enabled": True}}}
EXTERNAL = {
    "auth": {"existingSecret": "tokens"},
    "valkey": {"mode": "external", "external": {"existingSecret": "store"}},
    "clickhouse": {
        "mode": "external",
        "external": {"url": "https://clickhouse.example/rolltap", "existingSecret": "login", "tlsSecret": "tls"},
    },
}
_QUEUE = {"metric": {"name": "queued"}, "target": {"type": "AverageValue", "averageValue": "8"}}
AUTOSCALED = {
    "router": {"autoscaling": {"enabled": True, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600}}}},
    "telemetry": {"autoscaling": {"enabled": True}},
    "workers": {"rolltap": {"autoscaling": {"enabled": True, "metrics": [{"type": "Pods", "pods": _QUEUE}]}}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
OPEN = {"auth": {"enabled": False}, "networkPolicy": {"enabled": False}, "telemetry": {"enabled": False}}
PLACED = {
    "imagePullSecrets": [{"name": "registry"}],
    "model": {"tokenSecret": "hub"},
    "router": {"service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}}},
    "workers": {
        "rolltap": {
            "replicas": 4,
            "maxUnavailable": "25%",
            "nodeSelector": {"gpu": "true"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "podLabels": {"team": "7"},
            "podAnnotations": {"note": "a: b"},
            "env": [{"name": "HF_HOME", "value": "/hub"}],
            "volumes": [{"name": "hub", "persistentVolumeClaim": {"claimName": "hub"}}],
            "volumeMounts": [{"name": "hub", "mountPath": "/hub"}],
        }
    },
}
