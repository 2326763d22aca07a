"""The rules under promtool, and the dashboard against the Prometheus of `make stack`."""

import json
import math
import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.parse import urlencode

import grpc
import pytest
import yaml
from click.testing import CliRunner

from tests.api.rpc import calls
from tests.folders import file_of, numbered_folder
from tests.processes import eventually, get
from tests.requirements import ROOT, program

PROMETHEUS = ROOT / "docker/prometheus"
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/feedline.json").read_text())
RULES = [rule for group in yaml.safe_load((PROMETHEUS / "rules.yml").read_text())["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
STACK = [sys.executable, ROOT / "docker/stack.py", "--port=0", "--http-port=0", "--prometheus-port=0"]


def ask(prometheus, route, **parameters):
    status, text = get(f"{prometheus}/api/v1/{route}?{urlencode(parameters)}")
    assert status == 200, text
    return json.loads(text)["data"]


def filled_in(query):
    """Replaces the dashboard's variables as Grafana would, with all pipelines chosen."""
    return query.replace("$namespace", "local").replace("$pipeline", ".+").replace("$__rate_interval", "20s")


def has_data(prometheus, query):
    time.sleep(0.05)  # Callers poll, and Prometheus has new data only every few seconds.
    return any(math.isfinite(float(series["value"][1])) for series in ask(prometheus, "query", query=query)["result"])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """The address of a stack's Prometheus. Its server has a bad sample and has refused a call, so that those panels
    have something to show. Afterwards the stack has to end cleanly, with all of its parts.
    """
    program("prometheus")
    photos = numbered_folder(tmp_path_factory.mktemp("photos"), 128)
    file_of(photos, 5).write_bytes(b"")
    with subprocess.Popen([*STACK, "--step-seconds=1", photos], stdout=subprocess.PIPE, text=True) as stack:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += (line := stack.stdout.readline())
                assert line, output
            ports = re.findall(r"^(?:Status page|Prometheus)  +http://127.0.0.1:(\d+)$", output, re.MULTILINE)
            with grpc.insecure_channel(re.search(r"^Serving on (\S+)", output, re.MULTILINE)[1]) as channel:
                assert calls.ask(channel, "GetKeys", calls.good_request("GetKeys", "absent"))[0] == "INVALID_ARGUMENT"
            yield f"http://127.0.0.1:{ports[-1]}"
        finally:
            stack.terminate()
            stack.communicate(timeout=90)  # Its parts share the pipe, so this also waits for the trainer.
    assert stack.returncode == 0
    for port in ports:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(port)))


@pytest.mark.heavy
def test_every_query_of_the_dashboard_returns_data(prometheus):
    empty = [filled_in(target["expr"]) for panel in DASHBOARD["panels"] for target in panel["targets"]]

    def all_answered():
        empty[:] = [query for query in empty if not has_data(prometheus, query)]
        return not empty

    eventually(lambda: has_data(prometheus, "rate(feedline_samples_total[1m]) > 0"), 90)
    with suppress(AssertionError):
        eventually(all_answered, 60)
    assert [query for query in empty if not has_data(prometheus, query)] == []

    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"])).groups()
        choices[variable["name"]] = ask(prometheus, f"label/{label}/values", **{"match[]": series})
    assert choices == {"namespace": ["local"], "pipeline": ["train"]}


@pytest.mark.heavy
def test_the_rules_load_and_name_only_series_that_a_server_has(prometheus):
    def health():
        return [rule["health"] for group in ask(prometheus, "rules")["groups"] for rule in group["rules"]]

    eventually(lambda: has_data(prometheus, "feedline_samples_total") and health() == ["ok"] * len(RULES), 90)
    selectors = {found for rule in RULES for found in re.findall(r"(?<![:\w])feedline_\w+(?:{.*?})?", rule["expr"])}
    assert len(selectors) > 10
    assert [selector for selector in selectors if not ask(prometheus, "query", query=selector)["result"]] == []


@pytest.mark.heavy
def test_the_stack_says_why_it_cannot_start(tmp_path):
    program("prometheus")

    def complaint(*arguments, **environment):
        """These mistakes are found before the stack starts a process or handles a signal."""
        result = CliRunner().invoke(runpy.run_path(str(STACK[1]))["main"], [*STACK[2:], *arguments], env=environment)
        assert (result.exit_code, "Traceback" in result.output) == (2, False)
        return result.output

    assert "Prometheus is not on PATH" in complaint(PATH=str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --prometheus-port" in complaint(f"--prometheus-port={taken.getsockname()[1]}")
    result = subprocess.run([*STACK, tmp_path / "absent"], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "the server has ended with status 2" in result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules_test.yml"])
def test_promtool_passes(command):
    result = subprocess.run([program("promtool"), *command.split()], cwd=PROMETHEUS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_seen_to_fire_says_what_to_do_and_is_in_the_manual():
    cases = yaml.safe_load((PROMETHEUS / "rules_test.yml").read_text())["tests"]
    expected = [sample for case in cases for check in case["promql_expr_test"] for sample in check["exp_samples"]]
    assert set(re.findall(r'alertname="(\w+)"', " ".join(sample["labels"] for sample in expected))) == set(ALERTS)
    assert all(set(rule["annotations"]) == {"summary", "description"} for rule in ALERTS.values())
    assert re.findall(r"`(Feedline\w+)`", (ROOT / "docs/guides/monitoring.md").read_text()) == list(ALERTS)


def test_the_panels_use_the_provisioned_data_source_and_fill_the_grid_without_overlap():
    provisioning = yaml.safe_load((ROOT / "docker/grafana/provisioning/datasources/prometheus.yml").read_text())
    users = [*DASHBOARD["panels"], *DASHBOARD["templating"]["list"]]
    assert {user["datasource"]["uid"] for user in users} == {source["uid"] for source in provisioning["datasources"]}
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(at["y"] + y, at["x"] + x) for at in places for y in range(at["h"]) for x in range(at["w"])]
    assert sorted(cells) == [divmod(cell, 24) for cell in range(len(cells))]
