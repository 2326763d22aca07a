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


def test_a_zip_whose_order_is_in_doubt_says_so(serve, csv, tmp_path, caplog):
    parts = [csv(f"x/{number}.csv", "x", [number]) for number in range(11)]
    serve(fs.Pipeline(fs.Zip([parts[0], csv("y.csv", "y", range(11))])))
    assert '"10.csv" comes before "2.csv"' in caplog.text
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
