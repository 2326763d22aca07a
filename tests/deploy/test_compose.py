"""The Compose files as Compose itself resolves them. No engine is needed."""

import json
import os
import subprocess

import pytest
import yaml

from tests.deploy.settings import DRAIN_SECONDS, PORTS, unknown_flags
from tests.requirements import ROOT, program

pytestmark = pytest.mark.heavy

DOCKER = ROOT / "docker"
SERVERS = ["feedline", "replica"]


def services(*flags, **variables):
    command = [program("docker-compose"), "--env-file", os.devnull, *flags, "config", "--format", "json"]
    result = subprocess.run(command, cwd=DOCKER, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    return {volume["target"]: volume for volume in service.get("volumes", ())}


@pytest.fixture(scope="module")
def stack():
    return services()


def test_ports_are_on_loopback_and_containers_are_confined(stack):
    assert {port["host_ip"] for service in stack.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(service["cap_drop"] == ["ALL"] for service in stack.values())
    assert [name for name, service in stack.items() if not service.get("read_only")] == ["grafana"]


def test_no_service_depends_on_the_permissions_of_the_clone(stack):
    """Under umask 077, the containers' users could read none of its files."""
    assert {each["type"] for service in stack.values() for each in mounts(service).values()} == {"volume"}
    for stage in (ROOT / "docker/Dockerfile").read_text().split("\nFROM ")[1:]:
        copies = [line for line in stage.splitlines() if line.startswith("COPY")]
        assert stage.startswith("base AS wheel") or all("--chmod=" in line for line in copies)


def test_what_is_built_exists(stack):
    for service in stack.values():
        if build := service.get("build"):
            assert build["context"] == str(ROOT)
            assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()


def test_each_secret_comes_from_the_set_up_and_reaches_only_its_users(stack):
    def readers(volume):
        return {name for name in stack if any(each["source"] == volume for each in mounts(stack[name]).values())}

    assert readers("token") == {"setup", "trainer", *SERVERS}
    assert readers("grafana-password") == {"setup", "grafana"}
    for name in ("grafana", *SERVERS):
        assert stack[name]["depends_on"]["setup"]["condition"] == "service_completed_successfully"
    made = (DOCKER / "image/setup.sh").read_text()
    token, password = "/secrets/feedline/token", "/secrets/grafana/password"
    assert f"for secret in {token} {password};" in made
    assert stack["feedline"]["environment"]["FEEDLINE_TOKEN_FILE"] == token
    assert f"\nadmin_password = $__file{{{password}}}\n" in (DOCKER / "grafana/grafana.ini").read_text()


def test_replicas_are_like_the_first_server_with_free_ports_and_the_name_that_is_looked_up(stack):
    first, replica = (stack[name] for name in SERVERS)
    assert {key for key in first | replica if first.get(key) != replica.get(key)} == {"networks", "ports", "scale"}
    assert [(port["target"], port.get("published")) for port in replica["ports"]] == [(port, None) for port in PORTS]

    (name,) = replica["networks"]["default"]["aliases"]
    (job,) = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert [(each["names"], each["port"]) for each in job["dns_sd_configs"]] == [([name], PORTS[1])]
    assert f"{name}:{PORTS[0]}" in stack["trainer"]["command"]
    assert stack[name] is first


def test_the_token_may_cross_the_stacks_own_network_without_tls(stack):
    assert [stack[name]["environment"]["FEEDLINE_INSECURE"] for name in ("trainer", *SERVERS)] == ["1"] * 3


def test_the_trainer_is_where_the_first_server_can_lend_it_memory(stack):
    assert stack["trainer"]["network_mode"] == f"service:{SERVERS[0]}"


def test_a_server_has_time_to_drain(stack):
    assert int(stack["feedline"]["stop_grace_period"].removesuffix("s")) >= DRAIN_SECONDS + 5


@pytest.mark.parametrize("data", ["/srv/my photos", "photos"])
def test_data_takes_the_place_of_the_demo_and_is_read_only(stack, data):
    assert mounts(stack["feedline"])["/data"]["source"] == "demo"
    chosen = services(DATA=data, PIPELINES="pipelines.yaml", DATA_GROUP="1000")
    for server in (chosen[name] for name in SERVERS):
        assert [volume["target"] for volume in server["volumes"]].count("/data") == 1
        folder, cache = mounts(server)["/data"], mounts(server)["/cache"]
        assert (folder["type"], folder["source"], folder["read_only"]) == ("bind", str(DOCKER / data), True)
        assert (cache["type"], cache.get("read_only")) == ("volume", None)
        assert (server["command"], server["group_add"]) == (["serve", "/data/pipelines.yaml"], ["1000"])


def test_the_gpu_file_builds_for_a_gpu_and_reserves_one():
    chosen = services("-f", "compose.yaml", "-f", "compose.gpu.yaml")
    for server in (chosen[name] for name in SERVERS):
        assert (server["build"]["target"], server["build"]["args"]) == ("server", {"DEVICE": "gpu"})
        assert server["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert unknown_flags(server["environment"]) == []


def test_the_gpu_images_do_not_replace_those_for_the_cpu(stack):
    def images(chosen):
        return {chosen[name].get("image", f"feedline-{name}") for name in SERVERS}

    assert len(images(stack) | images(services("-f", "compose.yaml", "-f", "compose.gpu.yaml"))) == 4
