"""Keeps the files in docker/ in step with the server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from octavo_server.cli import parse_args
from octavo_server.commands.serve import read_args

DOCKER = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
EXIT_S = 10  # after the drain: for clients to read their last events, and the engine to end


def load(name):
    return yaml.safe_load((DOCKER / name).read_text())


def instruction(name):
    return json.loads(re.search(rf"^{name} [^[]*(\[.*\])$", DOCKERFILE, re.MULTILINE)[1])


def start(arguments):
    """The port and the settings of a container with these arguments."""
    args = parse_args([*instruction("ENTRYPOINT")[1:], *arguments])
    assert args.host == "0.0.0.0"
    return args.port, read_args(args)[1]


def test_every_query_names_series_and_labels_that_the_server_has(server):
    labels = {sample.name: {"instance", *sample.labels} for sample in server.samples()}
    dashboard = json.loads((DOCKER / "grafana/octavo.json").read_text())
    for target in (each for panel in dashboard["panels"] for each in panel["targets"]):
        used = re.findall(r"(\w+)=~", target["expr"])
        used += re.findall(r"{{(\w+)}}", target["legendFormat"])
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
        names = re.findall(r"vllm:\w+", target["expr"])
        assert names
        assert all(set(used) <= labels[name] for name in names), target

    (rule,) = load("kubernetes/adapter-values.yaml")["rules"]["custom"]
    series = set(re.findall(r"vllm:\w+", rule["seriesQuery"])) & labels.keys()
    renamed = rule["name"]["as"].replace("${1}", r"\1")
    wanted = load("kubernetes/autoscaler.yaml")["spec"]["metrics"]
    assert {re.sub(rule["name"]["matches"], renamed, name) for name in series} == {
        metric["pods"]["metric"]["name"] for metric in wanted
    }


def test_the_images_health_check_needs_no_key(guarded_server):
    port, _ = start(instruction("CMD"))
    check = [w.replace(str(port), str(guarded_server.port)) for w in instruction("HEALTHCHECK")]
    assert str(guarded_server.port) in check[-1]
    assert subprocess.run([sys.executable, *check[1:]]).returncode == 0


def test_compose_waits_for_the_drain_and_scrapes_the_server():
    service = load("compose.yaml")["services"]["octavo"]
    port, settings = start(service["command"])
    assert int(service["stop_grace_period"].removesuffix("s")) == settings.shutdown_timeout + EXIT_S
    (job,) = load("prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"octavo:{port}"]}]


def test_kubernetes_waits_for_the_drain_and_probes_without_a_key(guarded_server):
    pod = load("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    port, settings = start(container["args"])
    pause_s = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] == pause_s + settings.shutdown_timeout + EXIT_S
    (key,) = container["env"]  # a reference to a missing entry keeps the pod from starting
    assert key["valueFrom"]["secretKeyRef"] == {"name": "octavo", "key": "OCTAVO_API_KEY"}
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        request = container[probe]["httpGet"]
        assert ports[request["port"]] == port
        assert guarded_server.call(request["path"], headers={})[0] == 200
