"""The Dockerfile and the Kubernetes manifest agree with the server, and with each other."""

import asyncio
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.scripted_engine import ScriptedServer, recite, served_model
from turnout.cli.main import main

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
RESOURCES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
TEMPLATE = RESOURCES[0]["spec"]["template"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]


def instruction(name):
    """Returns the value of a Dockerfile instruction that is a JSON list."""
    return json.loads(re.search(rf"(?m)^{name} (.*)", DOCKERFILE)[1])


@pytest.fixture
def config(monkeypatch):
    """The server's settings in the manifest's container."""
    configs = []
    monkeypatch.setattr("turnout.server.run.serve", lambda _, config: configs.append(config))
    for variable in CONTAINER["env"]:
        monkeypatch.setenv(variable["name"], "from-the-secret")
    entrypoint = instruction("ENTRYPOINT")
    assert main([*entrypoint[entrypoint.index("turnout") + 1 :], *CONTAINER["args"]]) == 0
    return configs[0]


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource["kind"])
def test_the_manifest_fits_kubernetes_schema(resource):
    schema = pytest.importorskip("kubernetes_validate.utils")
    assert schema.validate(resource, "1.33", strict=True) == "1.33"
    with pytest.raises(schema.ValidationError, match="misspelt"):
        schema.validate(resource | dict(spec=resource["spec"] | dict(misspelt=1)), "1.33", True)


def test_the_server_listens_where_the_manifest_says_with_a_key_and_time_to_drain(config):
    (port,) = CONTAINER["ports"]
    assert (config.host, config.port) == ("0.0.0.0", port["containerPort"])
    assert config.api_key == ["from-the-secret"]
    _, sleep_seconds = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    drain_seconds = int(sleep_seconds) + config.shutdown_timeout
    assert drain_seconds < TEMPLATE["spec"]["terminationGracePeriodSeconds"]


def test_the_probes_and_the_scrape_need_no_key(config, tiny):
    probes = ("startupProbe", "readinessProbe", "livenessProbe")
    paths = [CONTAINER[probe]["httpGet"]["path"] for probe in probes]
    paths.append(TEMPLATE["metadata"]["annotations"]["prometheus.io/path"])
    model = served_model(tiny("qwen3"))
    model.config = config

    async def statuses():
        async with ScriptedServer(model) as server:
            server.engine.script = recite([97], lambda: 1)
            headers = {"host": "10.0.0.7:8000"}  # the kubelet calls a pod by its address
            return [(await server.request("GET", path, None, headers)).status for path in paths]

    assert asyncio.run(statuses()) == [200] * 4


def test_the_images_caches_are_on_volumes_that_replicas_can_share():
    access_modes = {each["metadata"]["name"]: each["spec"].get("accessModes") for each in RESOURCES}
    volumes = {volume["name"]: volume for volume in TEMPLATE["spec"]["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    for variable in ("TURNOUT_CACHE_DIR", "TRITON_CACHE_DIR", "HF_HOME"):
        folder = Path(re.search(rf"{variable}=(\S+)", DOCKERFILE)[1])
        (mount_path,) = filter(folder.is_relative_to, instruction("VOLUME"))
        claim = mounts[mount_path]["persistentVolumeClaim"]["claimName"]
        assert access_modes[claim] == ["ReadWriteMany"]


def test_what_the_dockerfile_copies_exists_and_is_not_ignored():
    lines = re.findall(r"(?m)^COPY (.*) \S+$", DOCKERFILE)
    sources = {source for line in lines for source in line.split()}
    assert all((ROOT / source).exists() for source in sources)
    assert sources == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
