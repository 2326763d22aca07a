"""The commands of docs/reference/protocol.md work as they are written, and its decoder reads what the client does."""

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
from feedline._protocol.errors import ERRORS
from feedline._transport.channels import SERVICE
from feedline.v1 import feedline_pb2 as pb
from tests.requirements import ROOT, program

PAGE = (ROOT / "docs/reference/protocol.md").read_text()
LISTING, READING = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def follow(tmp_path):
    """Runs a block of the page against a client's server, and gives the output."""
    program("grpcurl")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(block, client):
        script = block.replace("localhost:50051", client.server.target)
        result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def decoded(folder):
    read_batches = runpy.run_path(str(ROOT / "examples/decode_chunks.py"))["read_batches"]
    return list(read_batches((folder / "chunks.json").read_text()))


@pytest.mark.heavy
def test_grpcurl_lists_the_pipelines_and_reads_the_batches_that_the_client_does(follow, serve, folder, tmp_path):
    client = serve(folder)
    listing, reading = follow(LISTING, client), follow(READING, client)
    status = follow(LISTING.replace("ListPipelines", "GetStatus"), client)
    asking = LISTING.replace("ListPipelines", "GetKeys").replace("-plaintext", """-plaintext -d '{"ids": [0, 1]}'""")
    keys = follow(asking, client)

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
    follow(READING, client)

    assert (tmp_path / "chunks.json").read_text().count('"headers"') == chunks
    for got, batch in zip(decoded(tmp_path), client.stream(batch_size=16, seed=7), strict=True):
        arrays = [*batch.features.values(), batch.labels, *batch.lengths.values()]
        assert [array.tolist() for array in got["arrays"] + got["lengths"]] == [array.tolist() for array in arrays]


def test_the_page_names_every_call_and_the_proto_file_every_error():
    assert all(f"`{method.name}`" in PAGE or f"/{method.name}" in PAGE for method in SERVICE.methods)
    proto = (ROOT / "proto/feedline/v1/feedline.proto").read_text()
    assert all(re.search(rf"^// +{trailer} +{status.name} ", proto, re.M) for trailer, (status, _) in ERRORS.items())


def test_the_fields_that_the_page_names_exist():
    fields = {field.name for message in pb.DESCRIPTOR.message_types_by_name.values() for field in message.fields}
    named = re.findall(r"`([a-z_.]+)`", PAGE.partition("these duties:")[2])
    assert named
    assert {name for path in named for name in path.split(".")} <= fields
