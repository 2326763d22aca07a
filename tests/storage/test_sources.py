"""A bucket serves what a local copy does."""

import gzip
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline_server.storage import place_of
from tests.folders import noise, numbered, numbered_folder, numbers_in, save, write_examples
from tests.processes import server_process
from tests.sources.reading import open_source
from tests.sources.records.shards import write_tar
from tests.storage.buckets import key_of, s3, upload

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")]
CROP = [fs.RandomCrop(8)]


def png(root, number):
    return save(root.parent / "scratch.png", numbered(number)).read_bytes()


def photos(root):
    numbered_folder(root, 12)
    for name in ("class0/a #1?%41+é.png", "class0-b/deeper/x.png", "class0.png/y.png", "class1/.hidden.png"):
        save(root / name, noise(9, 9))
    (root / "class1/no extension").write_bytes(png(root, 3))
    (root / "class1/README").write_text("not an image")
    (root / "class2/broken.jpg").write_bytes(b"not an image")
    (root / "class2/empty.jpg").write_bytes(b"")
    return lambda path: fs.Pipeline(fs.ImageFolder(path), CROP)


def manifest(root):
    numbered_folder(root, 6)
    names = [*sorted(str(path.relative_to(root)) for path in root.glob("*/*")), "class0/absent.png"]
    (root / "list.csv").write_text("image,label\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names)))
    return lambda path: fs.Pipeline(fs.Csv(f"{path}/list.csv"), [fs.DecodeImage(), *CROP], features="image")


def records(root):
    for shard in range(3):
        write_examples(root / f"train-{shard}", [{"jpg": png(root, 4 * shard + n), "label": n} for n in range(4)])
    (root / "train-2").write_bytes(gzip.compress((root / "train-2").read_bytes()))
    return lambda path: fs.Pipeline(fs.TFRecord(f"{path}/train-*"), [fs.DecodeImage("jpg"), *CROP], features="jpg")


def shards(root):
    for shard in range(18):
        members = {f"{shard}.png": png(root, shard), f"{shard}.cls": b"1"}
        write_tar(root / f"{shard:02}.tar", members, "gz" if shard == 5 else "")
    return lambda path: fs.Pipeline(fs.WebDataset(f"{path}/{{00..17}}.tar"), CROP, features="image")


def text(root):
    (root / "a/b").mkdir(parents=True)
    (root / "a/b/rows.csv.gz").write_bytes(gzip.compress(b"x,label\n1,a\n2,b\n"))
    (root / "rows.csv.gz").write_bytes(gzip.compress(b"x,label\n3,a\n"))
    (root / "more.jsonl").write_text('{"y": 1}\n{"y": 2}\n{"y": 3}\n')
    return lambda path: fs.Pipeline(
        fs.Zip([fs.Csv(f"{path}/**/*.csv.gz"), fs.Jsonl(path)]), features=fs.Stack(["x", "y"])
    )


def parquet(root):
    for year in (2024, 2025):
        (root / f"year={year}").mkdir()
        pq.write_table(pa.table({"x": np.arange(50) + year}), root / f"year={year}/part")
    return lambda path: fs.Pipeline(fs.Parquet(path), features="x", labels="year")


def arrays(root):
    np.save(root / "x.npy", np.arange(40).reshape(10, 4))
    np.savez_compressed(root / "rest.npz", label=np.arange(10))
    return lambda path: fs.Pipeline(fs.Zip([fs.Numpy(f"{path}/x.npy"), fs.Numpy(f"{path}/rest.npz")]), features="data")


def epoch(client, name):
    return [
        (b.ids.tolist(), b.valid.tolist(), b.features.tobytes(), b.labels.tolist(), b.errors)
        for b in client.stream(name, batch_size=5)
    ]


@pytest.mark.parametrize("data", [photos, manifest, records, shards, text, parquet, arrays])
def test_a_bucket_has_the_fingerprints_and_the_batches_of_a_local_copy(serve, tmp_path, data):
    (root := tmp_path / "data").mkdir()
    pipeline_at = data(root)
    client = serve({"local": pipeline_at(root), "remote": pipeline_at(upload(root))})
    local, remote = (client.pipelines()[name] for name in ("local", "remote"))
    assert remote.order_fingerprint == local.order_fingerprint
    assert (remote.output_fingerprint, remote.classes) == (local.output_fingerprint, local.classes)
    assert epoch(client, "remote") == epoch(client, "local")
    assert client.keys("remote", range(local.num_samples)) == client.keys("local", range(local.num_samples))


@pytest.mark.parametrize("command", ["check", "warm"])
def test_a_url_is_the_path_of_a_command_and_its_splits_are_found(tmp_path, command):
    for split, count in {"train": 9, "val": 6}.items():
        numbered_folder(tmp_path / "data" / split, count)
    url = upload(tmp_path / "data")
    result = CliRunner().invoke(main, [command, url + "/", "--json", "--cache-dir", str(tmp_path / "cache")])
    reports = json.loads(result.stdout)["pipelines"]
    assert {name: report["num_samples"] for name, report in reports.items()} == {"train": 9, "val": 6}


def test_a_server_process_serves_a_url_and_ends_when_told(folder):
    with server_process(upload(folder)) as server, feedline.connect(server.target) as client:
        assert numbers_in(client.peek().features).tolist() == list(range(8))
        assert "dummy" not in server.summary
        server.terminate()
        assert server.wait() == 0


def test_a_listing_has_all_its_pages(wire, tmp_path):
    names = [f"{number:04}.jpg" for number in range(1010)]
    s3().upload({f"many/{name}": b"" for name in names})
    reader = open_source(fs.ImageFolder("s3://data/many"), tmp_path)
    assert reader.keys(np.arange(len(reader))) == names
    assert any("continuation-token" in listing for listing in wire.listings)


def test_an_object_of_several_parts_reads_like_a_file():
    content = random.Random(0).randbytes(11_000_000)
    s3().store.put("large/file", content, use_multipart=True)
    with place_of("s3://data/large/file").open("rb") as file:
        assert file.read() == content
        for offset, size in [(0, 5), (16_380, 10), (9_000_000, 3_000_000), (2_000_000, 200_000), (12_000_000, 1)]:
            file.seek(offset)
            assert file.read(size) == content[offset : offset + size]


def test_trainers_may_name_objects_under_the_root_and_no_others(serve, folder):
    url = upload(folder)
    client = serve({"any": fs.Pipeline(fs.OnRequest(url), CROP), "listed": fs.Pipeline(fs.ImageFolder(url), CROP)})
    s3().upload({f"{key_of(url)}/late.png": png(folder, 77), f"{key_of(url)}-outside.png": png(folder, 78)})
    assert numbers_in(next(client.load("any", [["late.png", "class0/0003.png"]])).features).tolist() == [77, 3]
    assert numbers_in(next(client.load("listed", [["class0/0003.png"]])).features).tolist() == [3]
    for name in ("any", "listed"):
        for absent in ("absent.png", "line\nbreak.png", "x" * 2000):
            with pytest.raises(feedline.BadDataError, match=r"no such file|xxxx"):
                next(client.load(name, [[absent]]))
        with pytest.raises(feedline.InvalidRequestError, match="leads out"):
            next(client.load(name, [["../photos-outside.png"]]))


def test_a_local_table_may_name_objects(serve, folder, tmp_path):
    url = upload(folder)
    (tmp_path / "list.csv").write_text(f"image,label\n{url}/class0/0002.png,0\nphotos/class0/0005.png,1\n")
    client = serve(fs.Pipeline(fs.Csv(tmp_path / "list.csv"), [fs.DecodeImage(), *CROP], features="image"))
    assert numbers_in(client.peek().features).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (fs.ImageFolder("s3://absent/photos"), "s3://absent: there is no such bucket"),
        (fs.ImageFolder("s3://data/absent"), "s3://data/absent: no such folder"),
        (fs.ImageFolder("s3://data/few/a.csv"), "this is a file, not a folder"),
        (fs.Csv("s3://data/few/b.csv"), "no such file or folder. s3://data/few holds a.csv"),
        (fs.Csv("s3://data/few/*.tsv"), "no file matches this pattern"),
        (fs.Csv(["s3://data/few/a.csv", "a.csv"]), "must all be local, or all lie in one bucket"),
        (fs.AudioFolder("s3://data/few"), "no sound files here"),
    ],
)
def test_a_wrong_url_is_explained(serve, source, message):
    s3().upload({"few/a.csv": b"x\n1\n"})
    with pytest.raises(fs.PipelineError, match=re.escape(message)):
        serve(fs.Pipeline(source))
