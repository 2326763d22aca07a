"""NumpyMap, Filter and the cache step."""

import io
import os

import numpy as np
import pytest
from PIL import Image

import feedline
import feedline_server as fs
from tests.folders import file_of, label_of, noise, numbered, numbers_in, save

ROWS = fs.Rows([{"x": number, "label": number % 3} for number in range(30)])


def epoch(client, name=None, **settings):
    len(client.stream(name, batch_size=1))
    return next(client.stream(name, **{"batch_size": 1000, "shuffle": False} | settings))


def logged(log):
    """A function that notes each number it is given, without capturing anything that changes."""

    def note(number):
        with open(log, "a") as file:
            file.write(f"{number}\n")

    def since_last_time():
        log.touch()
        numbers = sorted(map(int, log.read_text().split()))
        log.write_text("")
        return numbers

    return note, since_last_time


def test_a_numpy_map_makes_new_fields_with_keyed_draws(serve):
    def change(record, rng):
        return {
            "noisy": record["x"] + rng.random(2),
            "tokens": np.arange(record["x"] % 4),
            "label": record["label"] + 10,
        }

    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(change)]))
    batch = epoch(client)
    assert np.floor(batch.features["noisy"][:, 0]).tolist() == [*range(30)]
    assert len(set(batch.features["noisy"].ravel() % 1)) == 60
    assert batch.lengths["tokens"].tolist() == [number % 4 for number in range(30)]
    assert batch.labels.tolist() == client.labels().tolist() == [number % 3 + 10 for number in range(30)]
    assert np.array_equal(epoch(client, batch_size=7).features["noisy"], batch.features["noisy"][:7])
    assert not np.array_equal(epoch(client, seed=1).features["noisy"], batch.features["noisy"])


def test_a_map_sees_whole_decoded_images_and_geometric_steps_go_on_after_it(serve, folder):
    inverted = fs.NumpyMap(lambda record: {**record, "image": 255 - record["image"]})
    pipelines = {"plain": [fs.RandomCrop(8)], "mapped": [inverted, fs.RandomCrop(8)]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(folder), steps) for name, steps in pipelines.items()})
    assert np.array_equal(epoch(client, "mapped").features, 255 - epoch(client, "plain").features)
    assert client.pipelines()["mapped"].classes == ["class0", "class1", "class2"]
    (batch,) = client.load("mapped", [[file_of(folder, 7).read_bytes()]])
    assert numbers_in(255 - batch.features).tolist() == [7]

    for path in folder.glob("*/*"):
        path.unlink()
    assert client.labels("mapped").tolist() == [label_of(number, 40) for number in range(40)]


@pytest.mark.parametrize("where", [range(30), [13]], ids=["often", "rarely"])
def test_labels_that_depend_on_a_draw_come_only_in_batches(serve, where):
    def noisy(record, rng):
        noise = rng.integers(1000)
        return {**record, "label": noise if record["x"] in where else record["label"]}

    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(noisy)]))
    with pytest.raises(feedline.InvalidRequestError, match="differ from epoch to epoch"):
        client.labels()


def test_an_exception_reaches_the_trainer_with_the_key_and_the_log_with_its_traceback(serve, caplog):
    def fragile(record):
        return {"x": 1 // (int(record["x"]) - 17)}

    pipelines = {mode: fs.Pipeline(ROWS, [fs.NumpyMap(fragile, on_error=mode)]) for mode in ("fail", "fill")}
    client = serve(pipelines)
    with pytest.raises(feedline.BadDataError, match=r"'rows:17' failed: NumpyMap\(fragile\) raised ZeroDivisionError"):
        epoch(client, "fail")
    assert '1 // (int(record["x"]) - 17)' in caplog.text
    with pytest.warns(feedline.BadSampleWarning, match="rows:17"):
        assert [error.id for error in epoch(client, "fill").errors] == [17]


def test_a_shape_that_the_first_samples_did_not_show_is_an_error_that_says_how_to_declare_it(serve):
    def rare(record):
        return {"x": np.ones(3 if record["x"] == 13 else 2)}

    client = serve(
        {"a": fs.Pipeline(ROWS, [fs.NumpyMap(rare)]), "b": fs.Pipeline(ROWS, [fs.NumpyMap(rare, shapes={"x": [None]})])}
    )
    with pytest.raises(feedline.BadDataError, match=r"'rows:13'.*shapes=\{\"x\": \[None\]\}"):
        epoch(client, "a")
    assert epoch(client, "b").lengths["x"].sum() == 61


def test_unkeyed_draws_are_refused_unless_the_pipeline_is_declared_non_deterministic(serve):
    steps = [fs.NumpyMap(lambda record: {"x": np.random.random()})]
    with pytest.raises(fs.PipelineError, match="two different results"):
        serve(fs.Pipeline(ROWS, steps))
    assert not serve(fs.Pipeline(ROWS, steps, deterministic=False)).pipelines()["train"].deterministic


def test_cropping_after_a_map_has_made_floats_is_refused(serve, folder):
    steps = [fs.NumpyMap(lambda record: {"image": record["image"] / 255}), fs.RandomCrop(4)]
    with pytest.raises(fs.PipelineError, match="other than uint8 pixels"):
        serve(fs.Pipeline(fs.ImageFolder(folder), steps))


def test_a_filter_is_resolved_once_and_decodes_nothing_that_it_does_not_look_at(serve, folder, tmp_path):
    note, calls = logged(tmp_path / "log")

    def wanted(record):
        note(record["label"])
        return record["label"] != 1

    file_of(folder, 20).write_bytes(b"not an image")
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.Filter(wanted), fs.CenterCrop(8)])
    batch = epoch(client := serve(pipeline))
    kept = [number for number in range(40) if label_of(number, 40) != 1]
    assert (numbers_in(batch.features).tolist(), batch.ids.tolist()) == (kept, [*range(len(kept))])
    assert len(calls()) == 40

    assert serve(pipeline).pipelines()["train"].num_samples == len(kept)
    assert calls() == []
    unfiltered = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)]))
    with pytest.raises(feedline.StateMismatchError):
        unfiltered.stream(batch_size=1, state=client.stream(batch_size=1).state_dict())


def test_a_filter_that_keeps_nothing_says_so(serve):
    with pytest.raises(feedline.UnavailableError, match="keeps none of the 30 samples"):
        epoch(serve(fs.Pipeline(ROWS, [fs.Filter(lambda record: False)])))


@pytest.mark.parametrize("step", [fs.Cache(), fs.Filter(bool)], ids=["cache", "filter"])
def test_nothing_is_stored_after_a_random_step(serve, folder, step):
    with pytest.raises(fs.PipelineError, match="cannot come after random_flip"):
        serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Resize(8), fs.RandomFlip(), step]))


RARELY = fs.NumpyMap(lambda record, rng: {"x": rng.random() if record["x"] == 13 else 0.0})
UNKEYED = fs.NumpyMap(lambda record: {"x": np.random.random()})


@pytest.mark.parametrize("steps", [[RARELY], [RARELY, fs.NumpyMap(dict)], [UNKEYED]])
def test_a_map_that_draws_is_not_cached(serve, steps):
    with pytest.raises(feedline.UnavailableError, match=r"cache step cannot come after NumpyMap\(<lambda>\)"):
        epoch(serve(fs.Pipeline(ROWS, [*steps, fs.Cache()])))


def test_a_passing_fault_is_not_cached_as_a_bad_sample(serve, tmp_path):
    def fetch(record):
        if record["x"] == 13 and not (tmp_path / "up").exists():
            raise ConnectionResetError
        return record

    pipeline = fs.Pipeline(ROWS, [fs.NumpyMap(fetch, on_error="fill"), fs.Cache()])
    with pytest.raises(feedline.UnavailableError, match=r"rows:13.*ConnectionResetError"):
        epoch(serve(pipeline))
    (tmp_path / "up").touch()
    assert epoch(serve(pipeline)).valid.all()


def test_functions_that_differ_only_in_what_cannot_be_described_get_their_own_caches(serve):
    def reading(stream):
        return fs.NumpyMap(lambda record: {"text": stream.getvalue()})

    client = serve({name: fs.Pipeline(ROWS, [reading(io.StringIO(name)), fs.Cache()]) for name in "ab"})
    assert [epoch(client, name).features["text"][0] for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize("before", [[], [fs.Resize(short_side=16)], [fs.Resize(16), fs.CenterCrop(12)]])
def test_a_cache_changes_no_byte_and_no_state(serve, tmp_path, before):
    for number in range(6):
        save(tmp_path / f"images/{number}.jpg", noise(20 + number, 30, number))
        save(tmp_path / f"masks/{number}.png", noise(20 + number, 30, number)[..., 0])
    source = fs.Join([fs.ImageFolder(tmp_path / "images"), fs.ImageFolder(tmp_path / "masks", field="mask")])
    options = {"fields": {"mask": {"kind": "mask", "fill": 255}}, "features": "image", "labels": "mask"}
    after = [fs.RandomCrop(18), fs.RandomResizedCrop(9), fs.RandomFlip()]
    steps = {"plain": [*before, *after], "cached": [*before, fs.Cache(), *after]}
    client = serve({name: fs.Pipeline(source, steps[name], **options) for name in steps})
    plain, cached = (epoch(client, name, shuffle=True) for name in steps)
    assert (plain.features.tobytes(), plain.labels.tobytes()) == (cached.features.tobytes(), cached.labels.tobytes())
    assert plain.state == cached.state


def test_the_cache_step_computes_only_new_and_changed_files(serve, folder, tmp_path):
    note, calls = logged(tmp_path / "log")

    def brightness(record):
        note(numbers_in(record["image"][None])[0])
        return {"mean": record["image"].mean(), "label": record["label"]}

    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.NumpyMap(brightness), fs.Cache()])
    batch = epoch(client := serve(pipeline))
    assert batch.features["mean"].tolist() == [numbered(number).mean() for number in range(40)]
    assert client.pipelines()["train"].classes == ["class0", "class1", "class2"]
    assert calls() == [0, *range(40)]  # The first twice, to see that nothing is drawn.

    save(folder / "class0/0003a.png", numbered(77))
    Image.fromarray(numbered(78)).save(changed := file_of(folder, 9))
    os.utime(changed, (1, 1))
    means = epoch(serve(pipeline)).features["mean"]
    assert calls() == [77, 78]
    assert means[[4, 10]].tolist() == [numbered(77).mean(), numbered(78).mean()]


def test_a_new_file_of_a_table_costs_only_its_own_rows(serve, tmp_path):
    note, calls = logged(tmp_path / "log")
    steps = [fs.NumpyMap(lambda record: note(record["x"]) or {"text": "ab"[: record["x"] % 3]}), fs.Cache()]
    (tmp_path / "rows").mkdir()
    for name, rows in [("b.csv", "x\n1\n2\n"), ("a.csv", "x\n3\n")]:
        (tmp_path / "rows" / name).write_text(rows)
        texts = epoch(serve(fs.Pipeline(fs.Csv(tmp_path / "rows"), steps))).features["text"]
        assert set(calls()) == {*map(int, rows.split()[1:])}
    assert texts.tolist() == ["", "a", "ab"]


def test_code_in_yaml_is_refused_and_the_cache_step_is_not(serve, folder, tmp_path):
    (file := tmp_path / "pipelines.yaml").write_text(
        "pipelines: {train: {source: {type: image_folder, path: photos}, steps: [cache, {center_crop: 8}]}}"
    )
    assert numbers_in(epoch(serve(file)).features).tolist() == [*range(40)]
    file.write_text(file.read_text().replace("cache", "{filter: os.system}"))
    with pytest.raises(fs.PipelineError, match="only a pipeline file in Python can give"):
        serve(file)
