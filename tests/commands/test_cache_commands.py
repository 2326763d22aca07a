import os
import pty
import re
import subprocess

import pytest

from tests.commands.test_commands import feedline_command
from tests.warming import Project


@pytest.fixture(autouse=True)
def _one_worker(monkeypatch):
    monkeypatch.setenv("FEEDLINE_THREADS", "1")


def test_ls_and_prune_manage_the_space(tmp_path, serve):
    project = Project(tmp_path, 4)
    (project.root / "rows.csv").write_text("x,label\n1,2\n")
    project.json("warm", project.root / "rows.csv")
    (project.root / "rows.csv").write_text("x,label\n1,2\n3,4\n")
    report = project.json("warm", project.root / "rows.csv")["pipelines"]["train"]
    assert (report["num_samples"], report["rebuilt"][0].rpartition(": ")[2]) == (2, "the data has changed")
    project.warm()
    (stranger := project.cache / "samples/mine.txt").write_text("not Feedline's")
    samples, table = project.json("cache", "ls")["entries"]
    assert (samples["kind"], samples["what"], table["kind"]) == ("samples", "frames", "tables")
    assert samples["stored_bytes"] >= sum(pack.stat().st_size for pack in project.packs())

    project.write(1, 5)
    project.warm()
    assert len(project.packs()) == 5
    assert project.json("cache", "prune")["removed"] == []
    assert (len(project.packs()), project.warm()["computed_inputs"]) == (4, 0)

    client = serve(project.file, cache_dir=project.cache)
    assert len(project.json("cache", "prune", "--all", "--dry-run")["removed"]) == 2
    report = project.json("cache", "prune", "--all")
    assert [item["id"] for item in report["removed"]] == [table["id"]]
    assert [item["id"] for item in report["in_use"]] == [samples["id"]]

    client.server.stop()
    feedline_command("cache", "prune", "nonsense", "--cache-dir", project.cache, status=2)
    assert "frames" in feedline_command("cache", "prune", samples["id"][:8], "--cache-dir", project.cache).stdout
    assert project.json("cache", "ls")["entries"] == []
    assert stranger.exists()


@pytest.mark.heavy
def test_warm_draws_a_bar_in_a_terminal_and_ends_with_the_count(tmp_path):
    project, (ours, theirs) = Project(tmp_path, 8), pty.openpty()
    environment = os.environ | {"PAUSE": "0.03", "TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen(project.command("warm", project.file), stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal:
            while b"cached" not in shown:
                shown += terminal.read(4096)
    facts = r"━.* \d of 8 files, \d+ samples, [\d.]+ samples/s, 0:00:\d\d left, [\d.]+ kB of about [\d.]+ kB on disk"
    assert re.search(facts, shown.decode(errors="replace"))
    assert f"train: {project.samples} samples" in shown.decode(errors="replace")


def test_warm_refuses_a_name_that_is_no_pipeline(tmp_path):
    project = Project(tmp_path, 1)
    result = feedline_command("warm", project.file, "trian", "--cache-dir", project.cache, status=2)
    assert project.calls() == []
    assert 'did you mean "train"' in result.stderr
