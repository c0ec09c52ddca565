"""What the API server makes of the chart."""

import json
import re

import pytest

from rolltap.serving.process.lifecycle import FLUSH_SECONDS
from tests.deploy.cluster import CHART, RefusedError
from tests.deploy.pods import read_secrets, selects
from tests.deploy.variants import AUTOSCALED, ENGINES, EXTERNAL, MUTUAL_TLS, OPEN, PLACED, REPLICATED, values

pytestmark = pytest.mark.deploy

SCALED = {"router", "telemetry", "worker"}
OURS = {*SCALED, "ui"}
EVERYTHING = values(REPLICATED, ENGINES, MUTUAL_TLS, AUTOSCALED, stopSeconds=120)


def templates(namespace):
    return {name: deployment["spec"]["template"] for name, deployment in namespace.get("deployments").items()}


def pod(name, template):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **template["metadata"]},
        "spec": template["spec"],
    }


@pytest.mark.parametrize(
    ("settings", "components"),
    [
        pytest.param(values(), OURS, id="embedded"),
        pytest.param(EVERYTHING, {*OURS, "sglang", "vllm", "valkey", "clickhouse"}, id="everything"),
        pytest.param(values(REPLICATED, EXTERNAL, PLACED), OURS, id="external"),
        pytest.param(
            values(OPEN, ENGINES, workers={"rolltap": {"enabled": False}}), {"router", "sglang", "vllm"}, id="open"
        ),
    ],
)
def test_a_restricted_namespace_admits_every_pod(namespace, settings, components):
    namespace.install(settings)
    # Helm drops a misspelt field, with at most a warning.
    namespace.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=namespace.helm("get", "manifest", "rolltap")
    )
    found = templates(namespace)
    assert found.keys() == components
    namespace.create(*(pod(*each) for each in found.items()), dry_run="server")

    hidden = read_secrets(namespace).get("rolltap-auth", {}).values()
    assert not any(secret in json.dumps(found) for secret in hidden)
    for template in found.values():
        [container] = template["spec"]["containers"]
        assert template["spec"]["enableServiceLinks"] is False
        assert "$(" not in " ".join([*container.get("command", ()), *container.get("args", ())])
    unauthenticated = {name for name, template in found.items() if "ALLOW_UNAUTHENTICATED" in json.dumps(template)}
    assert unauthenticated == (set() if settings.get("auth", {}).get("enabled", True) else {"router"})


def test_that_namespace_refuses_root(namespace):
    namespace.install(values(router={"podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0}}))
    with pytest.raises(RefusedError, match="violates PodSecurity"):
        namespace.create(pod("router", templates(namespace)["router"]), dry_run="server")


def test_budgets_autoscalers_and_monitors_find_their_pods(namespace):
    namespace.install(EVERYTHING)
    pods, services = templates(namespace), namespace.get("services")
    budgets, autoscalers = namespace.get("pdb"), namespace.get("hpa")
    assert budgets.keys() == autoscalers.keys() == SCALED
    for name in SCALED:
        assert [each for each in pods if selects(budgets[name]["spec"]["selector"]["matchLabels"], pods[each])] == [
            name
        ]
        assert autoscalers[name]["spec"]["scaleTargetRef"]["name"] == f"rolltap-{name}"
        [container] = pods[name]["spec"]["containers"]
        linger = container["lifecycle"]["preStop"]["sleep"]["seconds"] if name != "worker" else 0
        assert {"name": "ROLLTAP_STOP_SECONDS", "value": "120"} in container["env"]
        assert pods[name]["spec"]["terminationGracePeriodSeconds"] > linger + 120 + FLUSH_SECONDS
    for name, gpus in {"worker": "1", "sglang": "2", "vllm": "1"}.items():
        [container] = pods[name]["spec"]["containers"]
        assert services[name]["spec"]["clusterIP"] == "None"
        assert container["resources"]["limits"] == {"nvidia.com/gpu": gpus}
        assert container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"] == 3600
    [monitor] = namespace.get("servicemonitors").values()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert [name for name in services if selects(monitor["spec"]["selector"]["matchLabels"], services[name])] == [
        "metrics"
    ]


@pytest.mark.parametrize(
    ("settings", "backend", "options", "requests"),
    [
        ({}, "vllm", ["tensor_parallel_size=1"], ("4", "24Gi", "40Gi")),
        (
            {"gpus": 4, "backend": "sglang", "backendOptions": {"quantization": "fp8", "max_total_tokens": 2_000_000}},
            "sglang",
            ["max_total_tokens=2000000", 'quantization="fp8"', "tp_size=4"],
            ("7", "48Gi", "40Gi"),
        ),
        (
            {"gpus": 4, "backendOptions": {"tensor_parallel_size": 2}, "resources": {"requests": {"memory": "9Gi"}}},
            "vllm",
            ["tensor_parallel_size=2"],
            ("7", "9Gi", "40Gi"),
        ),
        ({"backend": "torch", "resources": {"limits": {"memory": "9Gi"}}}, "torch", [], ("4", None, "8Gi")),
        ({"gpus": 0}, "torch", [], ("4", "72Gi", "8Gi")),
    ],
)
def test_a_worker_s_backend_and_requests_follow_its_gpus(namespace, settings, backend, options, requests):
    namespace.install(values(workers={"rolltap": {**settings, "args": ["--max-running=8"]}}))
    [container] = templates(namespace)["worker"]["spec"]["containers"]
    assert {"name": "ROLLTAP_BACKEND", "value": backend} in container["env"]
    assert container["args"] == [*(f"--backend-option={each}" for each in options), "--max-running=8"]
    assert tuple(map(container["resources"]["requests"].get, ("cpu", "memory", "ephemeral-storage"))) == requests
    assert container["securityContext"]["readOnlyRootFilesystem"] == (backend == "torch")


def test_a_worker_that_downloads_its_model_requests_disk_for_it(namespace):
    namespace.install(values(ENGINES, model={"name": "org/model", "sizeGi": 100}))
    pods = templates(namespace)
    found = {name: pods[name]["spec"]["containers"][0]["resources"]["requests"] for name in ("worker", "sglang")}
    assert found == {
        "worker": {"cpu": "4", "memory": "108Gi", "ephemeral-storage": "308Gi"},
        "sglang": {"cpu": "5", "memory": "116Gi", "ephemeral-storage": "108Gi"},
    }


def test_only_a_component_s_callers_reach_it(namespace):
    namespace.install(values(EVERYTHING, networkPolicy={"clients": [], "monitoring": []}))
    pods, allowed = templates(namespace), set()
    policies = namespace.get("networkpolicies")
    assert policies.keys() == pods.keys()
    for name, policy in policies.items():
        assert selects(policy["spec"]["podSelector"]["matchLabels"], pods[name])
        for rule in policy["spec"].get("ingress", ()):
            peers = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
            callers = [each for each in pods if any(selects(peer, pods[each]) for peer in peers)]
            allowed |= {(caller, f"rolltap-{name}:{port['port']}") for caller in callers for port in rule["ports"]}
    assert len(allowed) == 8
    assert allowed == {
        (name, address) for name in pods for address in re.findall(r"rolltap-\w+:\d{4}", json.dumps(pods[name]))
    }


def test_upgrades_keep_secrets_and_volumes(namespace):
    def strategies():
        return {name: each["spec"]["strategy"]["type"] for name, each in namespace.get("deployments").items()}

    shared = {"router": {"persistence": {"accessMode": "ReadWriteMany"}}}
    embedded = {"router": "Recreate", "telemetry": "Recreate", "worker": "RollingUpdate", "ui": "RollingUpdate"}
    namespace.install(values(shared))
    secrets, claims = read_secrets(namespace)["rolltap-auth"], namespace.get("pvc")
    assert len(set(secrets.values())) == 5
    assert strategies() == embedded

    namespace.install(values(REPLICATED))
    assert strategies() == dict.fromkeys(OURS, "RollingUpdate") | {"valkey": "Recreate", "clickhouse": "Recreate"}
    namespace.install(values(shared))
    assert strategies() == embedded
    assert read_secrets(namespace)["rolltap-auth"] == secrets

    namespace.helm("uninstall", "rolltap")
    left = namespace.get("pvc")
    assert all("deletionTimestamp" not in claim["metadata"] for claim in left.values())
    assert all(left[name]["metadata"]["uid"] == claim["metadata"]["uid"] for name, claim in claims.items())


def test_an_upgrade_leaves_replicas_to_the_autoscaler(namespace):
    namespace.install(EVERYTHING)
    namespace.kubectl("scale", "deployment/rolltap-router", "--replicas=5")
    namespace.install(values(EVERYTHING, image={"tag": "next"}))
    router = namespace.get("deployments")["router"]["spec"]
    assert router["replicas"] == 5
    assert router["template"]["spec"]["containers"][0]["image"] == "registry.example/rolltap:next"


REFUSALS = [
    ("router.replicas=2", "cannot share the embedded session store"),
    ("router.autoscaling.enabled=true", "cannot share the embedded session store"),
    ("telemetry.replicas=2", "cannot share the embedded ClickHouse"),
    ("telemetry.autoscaling.enabled=true", "cannot share the embedded ClickHouse"),
    ("router.replicas=2,valkey.mode=single", "ReadWriteMany"),
    ("image.repository=", "set image.repository"),
    ("workers.rolltap.image.repository=", "set workers.rolltap.image.repository: build the `vllm` target"),
    ("workers.rolltap.backend=torch,workers.rolltap.gpus=2", "uses one GPU"),
    ("workers.rolltap.backend=sglang,workers.rolltap.gpus=0", "needs a GPU"),
    ("workers.rolltap.args={--backend=torch}", "which the chart sets"),
    ("workers.vllm.backendOptions.quantization=fp8", "is a stock server"),
    ("model.name=", "set model.name"),
    ("clickhouse.mode=external", "go together"),
    ("clickhouse.external.url=http://server", "go together"),
    ("clickhouse.mode=external,clickhouse.external.url=http://a:b@server", "keep the login out"),
    ("valkey.mode=external", "go together"),
    ("tls.mutual=true", "needs tls.existingSecret"),
    ("workers.rolltap.autoscaling.enabled=true", "needs metrics"),
    ("workers.vllm.args={--api-key=1}", "arguments are not secret"),
    ("router.args={--stop-seconds=5}", "which the chart sets"),
    ("ui.args={--token=1}", "arguments are not secret"),
    ("router.replica=2", "replica'? (is )?not allowed"),
    ("valkey.mode=redis", "embedded.*single.*external"),
]


def test_values_that_cannot_work_are_refused(namespace):
    for setting, message in REFUSALS:
        with pytest.raises(RefusedError, match=message):
            namespace.helm("install", "rolltap", CHART, "--values", "-", "--set", setting, stdin=json.dumps(values()))
    assert not namespace.get("deployments,secrets")
