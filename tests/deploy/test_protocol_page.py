"""The commands and the decoder of docs/protocol.md, as they are written there."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import json_format

import feedline_server as fs
from feedline._protocol.status import ERRORS
from feedline._transport.channels import SERVICE
from feedline.v1 import feedline_pb2 as pb
from tests.requirements import ROOT, program

PAGE = (ROOT / "docs/protocol.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def follow(tmp_path):
    """Runs a block of the page against a client's server, and gives the output."""
    program("grpcurl")
    (tmp_path / "decode.py").write_text(*blocks("python"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(block, client):
        script = block.replace("localhost:50051", client.server.target)
        result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def decoded(folder):
    return list(runpy.run_path(str(folder / "decode.py"))["read_batches"]((folder / "chunks.json").read_text()))


@pytest.mark.heavy
def test_grpcurl_lists_the_pipelines_and_reads_the_batches_that_the_client_does(follow, serve, folder, tmp_path):
    client = serve(folder)
    listing, reading, keys, status = (follow(block, client) for block in blocks("sh"))

    (pipeline,) = json_format.Parse(listing, pb.ListPipelinesResponse()).pipelines
    assert (pipeline.name, pipeline.num_samples) == ("train", 40)
    assert json.loads(keys)["keys"] == client.keys("train", [0, 1])
    assert [each["name"] for each in json.loads(status)["pipelines"]] == ["train"]

    expected = list(client.stream("train", batch_size=16, seed=7))[:2]
    assert reading.splitlines() == [f"{batch.ids.tolist()} uint8[16, 224, 224, 3] int64[16]" for batch in expected]
    assert (tmp_path / "chunks.json").read_text().count('"data"') > 2  # Batches were cut into pieces.
    for got, batch in zip(decoded(tmp_path), expected, strict=True):
        np.testing.assert_equal([got["ids"], got["valid"], *got["arrays"]], [batch.ids, batch.valid, *batch])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("features", "chunks"), [(["word", "raw"], 1), (["word", "tokens"], 2)], ids=["two in a chunk", "padded"]
)
def test_the_pages_decoder_reads_tables(follow, serve, tmp_path, features, chunks):
    rows = [{"word": "é" * n, "raw": bytes(n % 3), "tokens": [0.5] * (n % 4 + 1), "label": n} for n in range(20)]
    client = serve(fs.Pipeline(fs.Rows(rows), features=features))
    follow(blocks("sh")[1], client)

    assert (tmp_path / "chunks.json").read_text().count('"headers"') == chunks
    for got, batch in zip(decoded(tmp_path), client.stream(batch_size=16, seed=7), strict=True):
        arrays = [*batch.features.values(), batch.labels, *batch.lengths.values()]
        assert [array.tolist() for array in got["arrays"] + got["lengths"]] == [array.tolist() for array in arrays]


def test_the_page_has_every_call_and_every_error():
    assert all(f"\n| `{method.name}` |" in PAGE for method in SERVICE.methods)
    assert all(f"\n| `{status.name}` | `{trailer}` |" in PAGE for trailer, (status, _) in ERRORS.items())


def test_the_fields_in_the_tables_on_the_status_exist():
    _, *tables = PAGE.partition("\n## Status")[2].partition("\n## ")[0].split("|---|---|")
    for message, table in zip((pb.Trainer, pb.Status), tables, strict=True):
        paths = re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
        assert paths
        for path in paths:
            descriptor = message.DESCRIPTOR
            for name in path.split("."):
                assert name in descriptor.fields_by_name, path
                descriptor = descriptor.fields_by_name[name].message_type
