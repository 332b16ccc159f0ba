"""The manifests as kustomize builds them, against the commands and metrics that they name."""

import re
import subprocess

import pytest
import yaml

from kvrelay_cli.flags import read_options
from kvrelay_cli.main import SERVICES, make_parser
from tests.support.tools import tool


@pytest.fixture(scope="module")
def manifests(pytestconfig):
    folder = pytestconfig.rootpath / "deploy/kubernetes"
    built = subprocess.check_output([tool("kustomize"), "build", folder])
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


@pytest.mark.parametrize("role", ["gateway", "prefill", "decode"])
def test_a_pod_fits_the_options_that_its_command_would_read(manifests, role):
    deployment = manifests["Deployment", f"kvrelay-{role}"]["spec"]
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    shared = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    environment = dict(shared)
    for variable in container.get("env", ()):
        value = re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], variable["value"])
        environment[variable["name"]] = value
    args = make_parser().parse_args(container["command"][1:])
    options = {}
    for kind, only in SERVICES[role][1].items():
        read = read_options(kind, args, environment, only)
        options |= {name: getattr(read, name) for name in only or kind.__struct_fields__}

    assert pod["enableServiceLinks"] is False
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["terminationGracePeriodSeconds"] > options["drain_timeout_seconds"] + 10
    assert ("Service", options["redis_url"].split("/")[2].partition(":")[0]) in manifests
    mounts = {each["mountPath"] for each in container["volumeMounts"]}
    assert options["cluster_secret_file"].rpartition("/")[0] in mounts
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    for probe, path in {"startup": "/health", "liveness": "/health", "readiness": "/ready"}.items():
        request = container[f"{probe}Probe"]["httpGet"]
        assert (request["path"], ports[request["port"]]) == (path, options["port"])

    inside, anyone = manifests["NetworkPolicy", "kvrelay"]["spec"]["ingress"]
    assert anyone == {"ports": [{"port": options["port"]}]}
    if role != "gateway":
        assert {"port": options["peer_port"]} in inside["ports"]
        assert (options["device"], options["weight_version"]) == ("cuda", options["revision"])
        assert "/dev/shm" in mounts
        assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0  # no GPU may be spare
    probe = container["startupProbe"]
    slowest = (
        pod["terminationGracePeriodSeconds"] + probe["periodSeconds"] * probe["failureThreshold"]
    )
    assert deployment["progressDeadlineSeconds"] > slowest


def test_the_autoscalers_read_metrics_that_exist(manifests, cluster, pytestconfig):
    gateway, decode = cluster.gateway(), cluster.decode()
    adapter = (pytestconfig.rootpath / "deploy/prometheus-adapter-values.yaml").read_text()
    for role in ("prefill", "decode"):
        spec = manifests["HorizontalPodAutoscaler", f"kvrelay-{role}"]["spec"]
        assert ("Deployment", spec["scaleTargetRef"]["name"]) in manifests
        for metric in spec["metrics"]:
            name = metric[metric["type"].lower()]["metric"]["name"]
            assert name in (decode if metric["type"] == "Pods" else gateway).metrics()
            assert name in adapter
