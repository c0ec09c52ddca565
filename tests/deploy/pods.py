"""Reads a release back from the API server, and resolves its containers as a kubelet would."""

import base64
import re

from tests.deploy.containers import Container


def read_secrets(namespace):
    return {
        secret["metadata"]["name"]: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        for secret in namespace.get("secrets").values()
    }


def selects(labels, template):
    return labels.items() <= template["metadata"]["labels"].items()


def containers(namespace, machine):
    secrets, services, claims = read_secrets(namespace), namespace.get("services"), namespace.get("pvc")
    claims = {claim["metadata"]["name"] for claim in claims.values()}
    configs = {config["metadata"]["name"]: config["data"] for config in namespace.get("configmaps").values()}
    return [
        _container(f"{name}-{replica}", deployment["spec"]["template"], secrets, configs, services, claims, machine)
        for name, deployment in namespace.get("deployments").items()
        for replica in range(deployment["spec"]["replicas"])
    ]


def _container(pod, template, secrets, configs, services, claims, machine):
    [spec] = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), text)

    for variable in spec["env"]:
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = secrets[source["name"]][source["key"]] if source else expand(variable["value"])

    volumes, config = {}, ""
    for volume in template["spec"]["volumes"]:
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        assert claim is None or claim in claims
        folder = volumes[volume["name"]] = machine.volume(claim or f"{pod}/{volume['name']}")
        if "secret" in volume:
            for key, value in secrets[volume["secret"]["secretName"]].items():
                (folder / key).write_text(value)
        if "configMap" in volume:
            [mount] = [mount for mount in spec["volumeMounts"] if mount["name"] == volume["name"]]
            config = configs[volume["configMap"]["name"]][mount["subPath"]]

    names = []
    for service in services.values():
        for port in service["spec"]["ports"]:
            if selects(service["spec"]["selector"], template) and port["targetPort"] in ports:
                assert port["port"] == ports[port["targetPort"]]
                names.append(f"{service['metadata']['name']}:{port['port']}")

    probes = [
        {
            kind: action | {"port": ports.get(action.get("port"), action.get("port"))}
            for kind, action in spec[f"{when}Probe"].items()
            if isinstance(action, dict)
        }
        for when in ("startup", "readiness", "liveness")
    ]
    command = [expand(word) for word in (*spec.get("command", ()), *spec.get("args", ()))]
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in spec["volumeMounts"]}
    return Container(spec["name"], command, env, mounts, names, probes, config)
