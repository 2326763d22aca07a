"""No sample is in two parts of a split: neither in two pipelines, nor at two starts."""

import hashlib
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import feedline_server as fs
from feedline._cli import main
from feedline_server.pipelines import split_history, split_records
from tests.folders import numbered_folder

PARTS = {"train": 0.8, "test": 0.2}


@pytest.fixture(autouse=True)
def _several_blocks_and_groups(monkeypatch):
    monkeypatch.setattr(split_history, "BLOCK_SAMPLES", 70)
    monkeypatch.setattr(split_records, "BLOCK_SAMPLES", 70)
    monkeypatch.setattr(split_records, "_GROUP_SAMPLES", 40)
    monkeypatch.setattr(split_records, "_HELD_BYTES", 1000)


def write(path, numbers, odd=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text("id,x,word\n" + odd + "".join(f"{n},{n % 7},w{n % 5}\n" for n in numbers))
    return path


def both(source, parts=PARTS, **options):
    return {name: fs.Pipeline(source, split=fs.Split(parts, name, **options)) for name in parts}


def is_in_test(key):
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") / 2**64 < 0.2


def crossing(old_keys, new_keys):
    return sum(is_in_test(old) != is_in_test(new) for old, new in zip(old_keys, new_keys, strict=True))


def keys(file, rows):
    return [f"{file}:{row}" for row in rows]


def test_one_source_cannot_be_split_in_two_ways(serve, tmp_path):
    file, other = write(tmp_path / "a/rows.csv", range(100)), write(tmp_path / "b/more.csv", range(100, 200))
    train, test = both(fs.Csv(file)).values()
    uneven = fs.Split({"train": 0.7, "test": 0.3}, "test")
    for changes, cause in (
        ({"split": uneven}, "different `parts`"),
        ({"split": uneven, "source": fs.Csv(file.parent, dtypes={"x": "float32"})}, "different `parts`"),
        ({"split": uneven, "source": fs.Mix([fs.Csv(other), fs.Csv(file)])}, "different `parts`"),
        ({"split": fs.Split(PARTS, "test", by="id")}, "different `by`"),
        ({"split": train.split}, 'both take the part "train"'),
        ({"split": fs.Split(PARTS, ["test", "train"])}, 'both take the part "train"'),
        ({"split": None}, '"test" has no `split`'),
        ({"source": fs.Csv([file, other])}, "other keys"),
        ({"source": fs.Zip([fs.Csv(other, prefix="b_"), fs.Csv(file)])}, "other keys"),
    ):
        with pytest.raises(fs.PipelineError, match=f"would share samples, since .*{cause}"):
            serve({"train": train, "test": replace(test, **changes)})


def test_equal_shares_other_data_and_a_pipeline_of_everything_are_served(serve, tmp_path):
    file, other = write(tmp_path / "a.csv", range(100)), write(tmp_path / "b.csv", range(100, 200))
    client = serve(
        {
            "train": fs.Pipeline(fs.Csv(file), split=fs.Split(PARTS, "train")),
            "test": fs.Pipeline(fs.Csv([file, other]), split=fs.Split({"test": 20, "train": 80}, "test")),
            "all": fs.Pipeline(fs.Csv(file)),
            "half": fs.Pipeline(fs.Csv(write(tmp_path / "c.csv", range(50))), split=fs.Split({"a": 50, "b": 50}, "a")),
        }
    )
    assert set(client.peek("train", 99).features["id"]).isdisjoint(client.peek("test", 99).features["id"])


def test_one_folds_test_part_may_train_in_another(serve, tmp_path):
    source, parts = fs.Csv(write(tmp_path / "a.csv", range(100))), {"a": 0.5, "b": 0.5}
    takes = {"train_0": "a", "val_0": "b", "train_1": "b", "val_1": "a", "train_eval": "a"}
    assert (
        len(serve({name: fs.Pipeline(source, split=fs.Split(parts, takes[name])) for name in takes}).pipelines()) == 5
    )


def test_a_deleted_row_is_refused_until_the_new_parts_are_accepted(serve, tmp_path):
    pipelines = both(fs.Csv(write(tmp_path / "a.csv", range(300), odd="-1,0.5,w\n")))
    serve(pipelines)
    write(tmp_path / "a.csv", range(300))  # This also makes "x" a column of whole numbers.
    count = crossing(keys("a.csv", range(1, 301)), keys("a.csv", range(300)))
    for _ in range(2):
        with pytest.raises(fs.PipelineError, match=f"split: {count} samples of .* in another part") as refusal:
            serve(pipelines)
    serve(both(pipelines["train"].source, by="id"))
    command = re.search("`feedline (.*)`", str(refusal.value))[1].split()
    assert CliRunner().invoke(main, command).exit_code == 0
    serve(pipelines)


def test_so_is_one_after_which_the_rows_were_renumbered(serve, tmp_path):
    def numbered(values):
        (tmp_path / "a.csv").write_text("n,x\n" + "".join(f"{n},{x}.5\n" for n, x in enumerate(values)))
        return both(fs.Csv(tmp_path))

    serve(numbered(range(100)))
    count = crossing(keys("a.csv", range(1, 100)), keys("a.csv", range(99)))
    with pytest.raises(fs.PipelineError, match=f"split: {count} samples"):
        serve(numbered(range(1, 100)))


def test_a_sibling_folder_under_path_is_refused(serve, tmp_path):
    serve(both(fs.Csv([first := write(tmp_path / "2023/a.csv", range(200)).parent])))
    count = crossing(keys("a.csv", range(200)), keys("2023/a.csv", range(200)))
    with pytest.raises(fs.PipelineError, match=f"split: {count} samples"):
        serve(both(fs.Csv([first, write(tmp_path / "2024/a.csv", range(200, 400)).parent])))


def test_changes_that_move_no_sample_and_new_shares_are_served(serve, tmp_path):
    source = fs.Csv(tmp_path)
    for numbers in (range(100), range(200), range(150), [*range(50), 999, *range(51, 150)]):
        write(tmp_path / "a.csv", numbers)
        serve(both(source))
    write(tmp_path / "0.csv", range(40))
    serve(both(source, {"train": 0.5, "test": 0.5}))


def test_a_damaged_record_of_a_split_is_reported(serve, tmp_path, caplog):
    source = fs.Csv(write(tmp_path / "data/a.csv", range(100)))
    serve(both(source), cache_dir=tmp_path / "cache")
    for path in tmp_path.glob("cache/splits/*/placed"):
        path.write_bytes(bytes(path.stat().st_size))
    serve(both(source), cache_dir=tmp_path / "cache")
    assert 'cannot be compared with this one, because its file "placed" is damaged' in caplog.text


def test_arrays_and_lists_are_recognized_by_their_values(serve, tmp_path):
    values = np.random.default_rng(0).random((100, 3))
    np.save(tmp_path / "a.npy", values)
    rows = [{"words": ["a"] * (n % 9), "numbers": [n] * (n % 4 + 1)} for n in range(100)]
    serve(both(fs.Numpy(tmp_path / "a.npy")))
    serve(both(fs.Rows(rows)))
    np.save(tmp_path / "a.npy", values[1:])
    for source, file in ((fs.Numpy(tmp_path / "a.npy"), "a.npy"), (fs.Rows(rows[1:]), "rows")):
        count = crossing(keys(file, range(1, 100)), keys(file, range(99)))
        with pytest.raises(fs.PipelineError, match=f"split: {count} samples"):
            serve(both(source))


def test_pictures_in_a_renamed_folder_are_refused(serve, tmp_path):
    root = numbered_folder(tmp_path / "photos", 60)
    pipelines = {name: replace(each, steps=[fs.CenterCrop(8)]) for name, each in both(fs.ImageFolder(root)).items()}
    serve(pipelines)
    names = sorted(path.name for path in (root / "class0").iterdir())
    shutil.move(root / "class0", root / "cats")
    count = crossing([f"class0/{name}" for name in names], [f"cats/{name}" for name in names])
    with pytest.raises(fs.PipelineError, match=f"split: {count} samples"):
        serve(pipelines)


def test_a_generator_with_too_few_inputs_is_split_only_by_a_field(serve):
    source = fs.Generated(range(2), lambda shard: ({"id": shard * 500 + n} for n in range(500)))
    parts = {"train": 0.95, "test": 0.05}
    client = serve(both(source, parts, by="id"), threads=1)
    assert len(client.peek("train", 1000).ids) == pytest.approx(950, abs=25)
    with pytest.raises(fs.PipelineError, match=r"far from their shares.* only 2 inputs\. Split `by` a field"):
        serve({"train": both(source, parts)["train"]})
