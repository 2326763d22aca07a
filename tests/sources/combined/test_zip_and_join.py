import wave

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import numbered, numbers_in, save


@pytest.fixture
def csv(tmp_path):
    def write(name, header, rows, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join([header, *map(str, rows)]))
        return fs.Csv(tmp_path / name.split("/")[0], header=True, **options)

    return write


def test_unequal_lengths_are_refused_with_both_counts(serve, csv):
    with pytest.raises(fs.PipelineError, match=r'"x\.csv" has 5 samples and "y\.csv" has 4'):
        serve(fs.Pipeline(fs.Zip([csv("x.csv", "x", range(5)), csv("y.csv", "y", range(4))])))
    with pytest.raises(fs.PipelineError, match=r"sources\[0\] has 5 samples and sources\[1\] has 1"):
        serve(
            fs.Pipeline(fs.Zip([csv("x/1.csv", "x", range(2)) and csv("x/2.csv", "x", range(3)), fs.Rows([{"y": 1}])]))
        )


def test_equally_many_files_are_compared_pair_by_pair(serve, csv):
    inputs = [csv(f"x/{number}.csv", "x", range(count)) for number, count in enumerate([3, 4])]
    targets = [csv(f"y/{number}.csv", "y", range(count)) for number, count in enumerate([4, 3])]
    with pytest.raises(fs.PipelineError, match=r'"0\.csv" has 3 samples and "0\.csv" has 4'):
        serve(fs.Pipeline(fs.Zip([inputs[0], targets[0]])))


def test_a_shared_field_name_needs_a_prefix(serve, csv):
    first = csv("a.csv", "v", [1, 2])
    with pytest.raises(fs.PipelineError, match=r'the field "v".*`prefix:`'):
        serve(fs.Pipeline(fs.Zip([first, csv("b.csv", "v", [3, 4])])))
    features, _ = serve(fs.Pipeline(fs.Zip([first, csv("b.csv", "v", [3, 4], prefix="b_")]))).peek()
    assert {name: array.tolist() for name, array in features.items()} == {"v": [1, 2], "b_v": [3, 4]}


def test_a_bad_row_on_either_side_keeps_its_place_and_names_its_file(serve, csv):
    sources = [csv("x.csv", "x", range(4)), csv("y.csv", "y,z", ["0,0", "1", "2,2", "3,3"])]
    with pytest.warns(feedline.BadSampleWarning, match=r"y\.csv:1: line 3"):
        batch = serve(fs.Pipeline(fs.Zip(sources))).peek()
    assert batch.features["x"][batch.valid].tolist() == batch.features["y"][batch.valid].tolist() == [0, 2, 3]


def test_a_join_matches_by_key_in_the_first_sources_order(serve, csv):
    left, right = csv("a.csv", "id,x", ["7,70", "3,30", "5,50"]), csv("b.csv", "label,id", ["c,5", "a,7", "b,3"])
    features, labels = serve(fs.Pipeline(fs.Join([left, right], key="id"))).peek()
    assert (list(features), features["x"].tolist(), labels.tolist()) == (["id", "x"], [70, 30, 50], [0, 1, 2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([1, 2], r'sources\[1\] lacks the keys "3"'),
        ([1, 2, 3, 4], r'sources\[0\] lacks the keys "4"'),
        ([1, 2, 3, 2], r'repeats the keys "2", the first of them in b\.csv:1 and b\.csv:3'),
    ],
)
def test_a_missing_or_repeated_key_is_named(serve, csv, keys, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(fs.Join([csv("a.csv", "id", [1, 2, 3]), csv("b.csv", "id", keys)], key="id")))


@pytest.mark.parametrize("spelling", ["{}", "{}.png", "photos/{}.png"])
def test_photos_join_a_table_of_labels_by_stem(serve, csv, tmp_path, spelling):
    for number in range(12):
        save(tmp_path / f"photos/{number}.png", numbered(number))
    labels = csv("labels.csv", "file,label", [f"{spelling.format(n)},{n * 10}" for n in range(12)])
    source = fs.Join([fs.ImageFolder(tmp_path / "photos"), labels], key="file")
    images, labels = next(serve(fs.Pipeline(source, [fs.RandomCrop(4)], features="image")).stream(batch_size=12))
    assert (numbers_in(images) * 10).tolist() == labels.tolist()


def test_stems_that_repeat_across_folders_match_by_their_paths(serve, tmp_path):
    for side in "ab":
        for number, name in enumerate(["x/1", "y/1"]):
            save(tmp_path / side / f"{name}.png", numbered(number))
    sides = [fs.ImageFolder(tmp_path / "a"), fs.ImageFolder(tmp_path / "b", classes=[], field="other")]
    features, _ = serve(fs.Pipeline(fs.Join(sides), [fs.RandomCrop(4)])).peek()
    assert numbers_in(features["other"]).tolist() == [0, 1]
    assert np.array_equal(features["image"], features["other"])


def pairs(client):
    features = client.peek(batch_size=99).features
    return sorted(zip(features["x"].tolist(), features["y"].tolist(), strict=True))


TWELVE = [(number, number) for number in range(12)]


@pytest.mark.parametrize(("order", "key"), [("numeric", int), ("alphabetical", str)])
def test_numbered_files_beside_one_table_need_their_order_said(serve, csv, order, key):
    (parts, *_) = [csv(f"x/features-{number}.csv", "x", [number]) for number in range(12)]
    labels = csv("labels.csv", "y", sorted(range(12), key=key))
    with pytest.raises(fs.PipelineError, match=r'"features-2\.csv" comes before "features-10\.csv".*`order: numeric`'):
        serve(fs.Pipeline(fs.Zip([parts, labels])))
    assert pairs(serve(fs.Pipeline(fs.Zip([parts, labels], order=order)))) == TWELVE


def test_a_list_of_files_is_followed_if_it_counts_upwards_or_that_is_asked_for(serve, csv, tmp_path):
    paths = [csv(f"{number}.csv", "x", [number]).path for number in range(12)]
    assert pairs(serve(fs.Pipeline(fs.Zip([fs.Csv(paths, header=True), csv("up.csv", "y", range(12))])))) == TWELVE
    sides = [fs.Csv(paths[2::-1], header=True), csv("down.csv", "y", [2, 1, 0])]
    with pytest.raises(fs.PipelineError, match="`order: listed`"):
        serve(fs.Pipeline(fs.Zip(sides)))
    assert pairs(serve(fs.Pipeline(fs.Zip(sides, order="listed")))) == TWELVE[:3]


def test_files_that_are_numbered_alike_pair_up_and_padding_on_one_side_is_noticed(serve, csv):
    (x, y, padded), *_ = [
        [csv(f"x/x-{n}.csv", "x", [n]), csv(f"y/y-{n}.csv", "y", [n]), csv(f"z/y-{n:02}.csv", "y", [n])]
        for n in range(12)
    ]
    assert pairs(serve(fs.Pipeline(fs.Zip([x, y])))) == TWELVE
    with pytest.raises(fs.PipelineError, match='it would pair "x-10" with "y-02"'):
        serve(fs.Pipeline(fs.Zip([x, padded])))
    assert pairs(serve(fs.Pipeline(fs.Zip([x, padded], order="numeric")))) == TWELVE


@pytest.mark.parametrize("spelling", ["{}", "{}.png", "C:\\photos\\{}.png"])
def test_a_table_that_names_a_folders_files_must_have_their_order(serve, csv, tmp_path, spelling):
    for number in range(12):
        save(tmp_path / f"photos/{number}.png", numbered(number))

    def zipped(numbers):
        table = csv("labels.csv", "picture,label", [f"{spelling.format(n)},{n * 10}" for n in numbers])
        source = fs.Zip([fs.ImageFolder(tmp_path / "photos"), table])
        return serve(fs.Pipeline(source, [fs.RandomCrop(4)], features="image"))

    with pytest.raises(fs.PipelineError, match="`type: join` with `key: picture`"):
        zipped(range(12))
    images, labels = zipped(sorted(range(12), key=str)).peek(batch_size=12)
    assert (numbers_in(images) * 10).tolist() == labels.tolist()


def test_sounds_are_checked_against_a_table_and_join_it(serve, csv, tmp_path):
    (tmp_path / "sounds").mkdir()
    for name, length in ("a", 100), ("b", 200), ("c", 300):
        with wave.open(str(tmp_path / f"sounds/{name}.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(bytes(2 * length))
    sides = [fs.AudioFolder(tmp_path / "sounds"), csv("t.csv", "file,label", ["c.wav,300", "a.wav,100", "b.wav,200"])]
    with pytest.raises(feedline.FeedlineError, match='it would pair "a" with "c"'):
        serve(fs.Pipeline(fs.Zip(sides)), threads=1).labels()
    assert serve(fs.Pipeline(fs.Join(sides, key="file"))).labels().tolist() == [100, 200, 300]


def test_two_tables_whose_ids_are_in_different_orders_are_not_zipped(serve, csv):
    first = csv("a.csv", "id,x", ["1,1", "2,2", "3,3"])
    with pytest.raises(fs.PipelineError, match="`type: join` with `key: id`"):
        serve(fs.Pipeline(fs.Zip([first, csv("b.csv", "id,y", ["1,1", "3,3", "2,2"], prefix="b_")])))


def test_folders_whose_names_show_a_shift_are_not_zipped(serve, tmp_path):
    for name in ("one/a", "one/b", "two/b", "two/c"):
        save(tmp_path / f"{name}.png")
    with pytest.raises(fs.PipelineError, match='it would pair "a" with "b"'):
        serve(fs.Pipeline(fs.Zip([fs.ImageFolder(tmp_path / "one"), fs.ImageFolder(tmp_path / "two", field="mask")])))


def test_a_join_refuses_empty_keys_and_contradicting_folders(serve, csv, tmp_path):
    with pytest.raises(fs.PipelineError, match=r'a\.csv:1 has no "id"'):
        serve(
            fs.Pipeline(fs.Join([csv("a.csv", "id,x", ["1,1", ",2"]), csv("b.csv", "id,y", ["1,1", ",2"])], key="id"))
        )
    save(tmp_path / "photos/cat/1.png")
    with pytest.raises(fs.PipelineError, match='"cat/1" and "dog/1"'):
        serve(fs.Pipeline(fs.Join([fs.ImageFolder(tmp_path / "photos"), csv("c.csv", "f", ["dog/1.png"])], key="f")))


def test_a_joins_key_survives_a_prefix_and_gives_way_to_an_image(serve, csv, tmp_path):
    sides = [csv("a.csv", "id,v", ["1,10", "2,20"]), csv("b.csv", "id,v", ["2,4", "1,3"], prefix="b_")]
    assert serve(fs.Pipeline(fs.Join(sides, key="id"))).peek().features["b_v"].tolist() == [3, 4]
    save(tmp_path / "photos/1.png")
    sides = [csv("c.csv", "image,label", ["1.png,a cat"], classes=[]), fs.ImageFolder(tmp_path / "photos")]
    features, labels = serve(fs.Pipeline(fs.Join(sides, key="image"))).peek()
    assert (features["image"].shape, labels.tolist()) == ((1, 8, 8, 3), ["a cat"])


def test_the_classes_of_one_part_do_not_touch_the_label_of_another(serve, csv, tmp_path):
    for name in ("1/a", "2/b"):
        save(tmp_path / f"photos/{name}.png")
    sides = [fs.ImageFolder(tmp_path / "photos", classes=[1, 2]), csv("ages.csv", "file,age", ["a,2", "b,1"])]
    assert serve(fs.Pipeline(fs.Join(sides, key="file"), labels="age")).labels().tolist() == [2, 1]


@pytest.mark.parametrize(("column", "spelling"), [("file", "IMG_{}.PNG"), ("id", "{}"), ("ImageId", "{}")])
def test_a_table_may_name_files_in_capitals_or_by_their_numbers(serve, csv, tmp_path, column, spelling):
    for number in range(3):
        save(tmp_path / f"photos/img_{number}.png", numbered(number)[:8])

    def zipped(numbers):
        table = csv("a.csv", f"{column},label", [f"{spelling.format(number)},{number}" for number in numbers])
        return fs.Pipeline(fs.Zip([fs.ImageFolder(tmp_path / "photos"), table]), features="image")

    images, labels = serve(zipped([0, 1, 2])).peek()
    assert numbers_in(images).tolist() == labels.tolist()
    with pytest.raises(fs.PipelineError, match="`type: join`"):
        serve(zipped([2, 0, 1]))


def test_an_id_is_recognized_in_camel_case(serve, csv):
    tables = csv("a.csv", "PassengerId", [1, 2, 3], prefix="a_"), csv("b.csv", "PassengerId", [3, 1, 2])
    with pytest.raises(fs.PipelineError, match="`key: PassengerId`"):
        serve(fs.Pipeline(fs.Zip(tables)))


def test_files_that_are_named_by_words_need_their_order_said(serve, csv, tmp_path):
    labels = csv("labels.csv", "label", range(4))
    for folder, names in (("months", ["jan", "feb"]), ("parts", ["part-aa", "part-ab"])):
        for number, name in enumerate(names):
            csv(f"{folder}/{name}.csv", "x", [2 * number, 2 * number + 1])
    with pytest.raises(fs.PipelineError, match=r'whether "feb\.csv" comes before "jan\.csv"'):
        serve(fs.Pipeline(fs.Zip([fs.Csv(tmp_path / "months"), labels])))
    months = fs.Csv([tmp_path / "months/jan.csv", tmp_path / "months/feb.csv"])
    for source in (fs.Zip([months, labels], order="listed"), fs.Zip([fs.Csv(tmp_path / "parts"), labels])):
        features, served = serve(fs.Pipeline(source)).peek()
        assert features["x"].tolist() == served.tolist()
