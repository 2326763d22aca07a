"""A restart takes from the cache what the first start found in the samples, unless that may have changed."""

import os
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import feedline_server as fs
from feedline_server.cache import entries
from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.opening import CacheSettings, PipelineSettings, open_catalog
from feedline_server.pipelines.sampling import orders, shares
from feedline_server.sources import remembered, subsets
from tests.capped import run_capped

PARTS = {"train": 0.8, "test": 0.2}


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(remembered, "LEAST_SAMPLES", 0)
    for module in (subsets, shares, orders):
        monkeypatch.setattr(module, "_BLOCK", 64)


def write(path, rows=200, seed=0):
    rng = np.random.default_rng(seed)
    cities, labels = pa.array([f"city {number}" for number in range(20)]), pa.array(["no", "yes", "maybe"])
    columns = {"id": np.arange(rows), "other": np.arange(rows)[::-1], "x": rng.random(rows)}
    columns |= {"city": cities.take(rng.integers(0, 20, rows)), "label": labels.take(rng.geometric(0.7, rows) % 3)}
    pq.write_table(pa.table(columns), path)
    return fs.Parquet(path)


@pytest.fixture
def pipeline(tmp_path):
    steps = [fs.Categorical(), fs.Standardize("x")]
    return fs.Pipeline(write(tmp_path / "a.parquet"), steps, split=fs.Split(PARTS, "train"), sampling="balanced")


def start(pipeline, cache):
    """Returns all that a start decides, and the tasks that it has gone through."""
    tasks = []

    @contextmanager
    def progress(task, *_):
        tasks.append(task.split()[0])
        yield lambda *_: None

    with open_catalog({"train": pipeline}, PipelineSettings(cache=CacheSettings(cache)), progress) as catalog:
        catalog.open("train")
        opened = catalog.pipelines["train"]
        count = len(opened.reader)
        ids = opened.weighted.ids(RandomKeys(1, 0, np.arange(count)), count)
        return (opened.info, opened.notes, opened.reader.keys(ids)), set(tasks) - {"Listing"}


def afresh(pipeline, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remembered, "LEAST_SAMPLES", 1 << 60)
        for module in (subsets, shares, orders):
            patch.setattr(module, "_BLOCK", 1 << 16)
        return start(pipeline, tmp_path / "afresh")[0]


@pytest.mark.parametrize("sampling", ["balanced", {"balance": "city", "weights": "x"}])
def test_a_restart_reads_no_sample_and_decides_the_same(pipeline, tmp_path, sampling):
    pipeline = replace(pipeline, sampling=sampling)
    first, tasks = start(pipeline, tmp_path / "cache")
    assert tasks >= {"Splitting", "Fitting", "Reading"}
    assert start(pipeline, tmp_path / "cache") == (first, set())
    assert first == afresh(pipeline, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"split": fs.Split(PARTS, "test")},
        {"split": fs.Split(PARTS, "train", by="id")},
        {"limit": 50},
        {"labels": "city"},
        {"sampling": {"balance": True, "strength": 0.5}},
        {"steps": [fs.Categorical(min_count=9), fs.Standardize("x")]},
        {"steps": [fs.Categorical(), fs.Cast("float16", fields="x"), fs.Standardize("x")]},
    ],
)
def test_another_pipeline_gets_its_own_answers(pipeline, tmp_path, change):
    before, changed = start(pipeline, tmp_path / "cache")[0], replace(pipeline, **change)
    assert before != start(changed, tmp_path / "cache")[0] == afresh(changed, tmp_path)


def test_other_data_replaces_the_answers(pipeline, tmp_path):
    before, kept = start(pipeline, tmp_path / "cache")[0], {*tmp_path.glob("cache/tables/*/")}
    write(tmp_path / "a.parquet", seed=1)
    assert before != start(pipeline, tmp_path / "cache")[0] == afresh(pipeline, tmp_path)
    assert {*tmp_path.glob("cache/tables/*/")} == kept


def test_what_depends_on_users_code_is_found_at_each_start(pipeline, tmp_path):
    pipeline = replace(pipeline, steps=[fs.NumpyMap(lambda row: row | {"x": row["x"] * 2}), fs.Standardize("x")])
    start(pipeline, tmp_path / "cache")
    assert "Fitting" in start(pipeline, tmp_path / "cache")[1]


def test_a_sampling_by_what_code_in_a_view_gives_is_not_kept(folder, tmp_path):
    view = [fs.CenterCrop(4), fs.NumpyMap(lambda row: row | {"weight": 1.0 + row["label"]})]
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.Views([view])], sampling={"weights": "weight*"})
    start(pipeline, tmp_path / "cache")
    assert not [*tmp_path.glob("cache/tables/*/")]


def test_damaged_answers_are_found_again(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_TRIED_PIECES", 0)
    first = start(pipeline, tmp_path / "cache")[0]
    for name in ("places", "_members"):
        (path,) = tmp_path.glob(f"cache/tables/*/{name}")
        path.write_bytes(os.urandom(path.stat().st_size))
    assert start(pipeline, tmp_path / "cache") == (first, {"Splitting", "Reading"})


@pytest.mark.heavy
def test_a_large_table_starts_in_little_memory_and_restarts_in_less(tmp_path):
    write(tmp_path / "a.parquet", rows=1_500_000)
    train = {"source": {"type": "parquet", "path": "a.parquet"}, "split": {"parts": PARTS, "take": "train"}}
    train |= {"steps": ["categorical", {"standardize": "x"}], "sampling": "balanced"}
    (file := tmp_path / "pipelines.yaml").write_text(yaml.dump({"pipelines": {"train": train}}))
    first, again = (run_capped("warm", file, "--cache-dir", tmp_path / "cache", mib=mib) for mib in (300, 130))
    assert first.returncode == again.returncode == 0
