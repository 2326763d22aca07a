"""A real kube-apiserver accepts the manifests, and their parts fit together."""

import functools
import json
import re
import subprocess

import pytest
import yaml

from tests.deploy.settings import PORTS, unknown_flags
from tests.requirements import ROOT

pytestmark = pytest.mark.heavy

KUBERNETES = ROOT / "docker/kubernetes"
OVERLAYS = sorted(path.name for path in (KUBERNETES / "overlays").iterdir())
DRY_RUN = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o", "json"]


@pytest.fixture(scope="module")
def manifests(kubectl):
    """Gives the text that Kustomize makes of an overlay."""
    return functools.cache(lambda overlay: kubectl("kustomize", KUBERNETES / "overlays" / overlay).stdout)


@pytest.fixture(scope="module")
def accepted(kubectl, manifests):
    """Gives an overlay's objects by kind and name, as the server would store them."""

    @functools.cache
    def apply(overlay):
        items = json.loads(kubectl(*DRY_RUN, "-f", "-", input=manifests(overlay)).stdout)["items"]
        return {(item["kind"], item["metadata"]["name"]): item for item in items}

    return apply


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def variables_of(workload, objects):
    (container,) = pod_of(workload)["containers"]
    shared = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    return shared | {variable["name"]: variable.get("value") for variable in container["env"]}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_is_accepted_and_its_parts_fit_together(accepted, overlay):
    objects = accepted(overlay)
    servers, jobs = objects["Deployment", "feedline"], [item for (kind, _), item in objects.items() if kind == "Job"]
    variables, (container,) = variables_of(servers, objects), pod_of(servers)["containers"]
    assert unknown_flags(variables) == []
    assert "FEEDLINE_TOKEN_FILE" in variables
    assert ("FEEDLINE_TLS_CERT" in variables) != (variables.get("FEEDLINE_INSECURE") == "1")
    assert container["image"] != "feedline"
    for warm in jobs:
        assert variables_of(warm, objects).items() <= variables.items()
        assert pod_of(warm)["containers"][0]["image"] == container["image"]
    assert pod_of(servers)["terminationGracePeriodSeconds"] >= int(variables["FEEDLINE_DRAIN_SECONDS"]) + 5
    assert [port["containerPort"] for port in container["ports"]] == PORTS
    assert objects["Service", "feedline"]["spec"]["clusterIP"] == "None"

    folders = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert all(value.rpartition("/")[0] in folders for value in variables.values() if str(value).startswith("/secrets"))
    assert not [name for kind, name in objects if kind == "Secret"]

    for kind in {"Service", "PodDisruptionBudget", "PodMonitor"} & {kind for kind, _ in objects}:
        selector = objects[kind, "feedline"]["spec"]["selector"]
        wanted = selector.get("matchLabels", selector).items()
        matches = [wanted <= each["spec"]["template"]["metadata"]["labels"].items() for each in (servers, *jobs)]
        assert matches == [True] + [False] * len(jobs), kind


def test_the_job_with_a_server_beside_its_trainer_is_accepted(kubectl):
    pod = pod_of(json.loads(kubectl(*DRY_RUN, "-f", KUBERNETES / "beside-trainer.yaml").stdout))
    (sidecar,), (trainer,) = pod["initContainers"], pod["containers"]
    server, client = ({entry["name"]: entry.get("value") for entry in each["env"]} for each in (sidecar, trainer))
    assert (sidecar["restartPolicy"], unknown_flags(server)) == ("Always", [])
    assert client["FEEDLINE_TARGET"] == f"{server['FEEDLINE_HOST']}:{PORTS[0]}"


def test_the_minimal_overlay_needs_no_storage_for_its_cache(accepted):
    objects = accepted("minimal")
    assert not {"PersistentVolumeClaim", "Job"} & {kind for kind, _ in objects}
    assert {"name": "cache", "emptyDir": {}} in pod_of(objects["Deployment", "feedline"])["volumes"]


@pytest.mark.parametrize("overlay", ["production", "gpu"])
def test_a_full_overlay_names_a_storage_class_and_shows_the_autoscaler_no_extra_pods(accepted, overlay):
    objects = accepted(overlay)
    assert ("Job", "feedline-warm") in objects
    assert objects["PersistentVolumeClaim", "feedline-cache"]["spec"]["storageClassName"]
    assert objects["Deployment", "feedline"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_the_gpu_overlay_gives_servers_and_job_a_gpu_and_keeps_tls(accepted):
    objects = accepted("gpu")
    for workload in (objects["Deployment", "feedline"], objects["Job", "feedline-warm"]):
        assert pod_of(workload)["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
        assert variables_of(workload, objects)["FEEDLINE_DEVICE"] == "gpu"
    assert "FEEDLINE_TLS_KEY" in variables_of(objects["Deployment", "feedline"], objects)


def test_the_autoscaler_follows_a_rule_that_is_deployed(accepted):
    objects = accepted("production")
    (metric,) = objects["HorizontalPodAutoscaler", "feedline"]["spec"]["metrics"]
    adapter = yaml.safe_load((KUBERNETES / "components/autoscaling/adapter-values.yaml").read_text())
    (offered,) = adapter["rules"]["external"]
    assert offered["name"]["as"] == metric["external"]["metric"]["name"]
    groups = objects["PrometheusRule", "feedline"]["spec"]["groups"]
    assert offered["seriesQuery"] in [rule.get("record") for group in groups for rule in group["rules"]]
    subprocess.run([ROOT / "scripts/generate-kubernetes-rules", "--check"], check=True)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe:", "readynessProbe:", "readynessProbe"),
        ("maxReplicas: 16", "maxReplicas: 1", "must be greater than or equal to `minReplicas`"),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "would violate PodSecurity"),
    ],
    ids=["unknown field", "invalid value", "not restricted"],
)
def test_a_broken_manifest_is_rejected(kubectl, manifests, right, wrong, complaint):
    manifest = next(text for text in manifests("production").split("\n---\n") if right in text)
    result = kubectl(*DRY_RUN, "-f", "-", input=manifest.replace(right, wrong), check=False)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_manuals_overlay_changes_the_settings(kubectl, tmp_path):
    (change,) = re.findall(r"```yml\n(.*?)```", (ROOT / "docs/guides/deployment.md").read_text(), re.DOTALL)
    (tmp_path / "base").symlink_to(KUBERNETES / "base")
    (tmp_path / "kustomization.yaml").write_text(f"namespace: feedline\nresources: [base]\n{change}")
    items = json.loads(kubectl(*DRY_RUN, "-k", tmp_path).stdout)["items"]
    (settings,) = (item["data"] for item in items if item["kind"] == "ConfigMap")
    assert (settings["DATA"], unknown_flags(settings)) == ("/data/pipelines.yaml", [])
