"""Held-out pipelines mean by their numbers what the training one does."""

from dataclasses import replace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import save

TRAIN = "age,city,size,label\n20,Lima,1,bird\n30,Oslo,2,cat\n70,Pune,6,dog\n"
HELD_OUT = "size,label,city,age\n4,cat,Oslo,40\n3,dog,Pune,10\n"


@pytest.fixture
def tables(tmp_path):
    def pipeline(name, text, *steps, **options):
        (tmp_path / name).write_text(text)
        steps = steps or [fs.Categorical(), fs.Standardize()]
        return fs.Pipeline(fs.Csv(tmp_path / name, **options), steps, features=fs.Stack("*"), shuffle=False)

    return pipeline


def photos(root, *classes, **options):
    for name in classes:
        save(root / name / f"{name}.png")
    return fs.ImageFolder(root, **options)


def rows(labels, **options):
    return fs.Pipeline(fs.Rows([{"x": 0, "label": label} for label in labels], **options))


@pytest.mark.parametrize(("training", "held_out"), [("train", "validation"), ("Training_set", "dev-clean")])
def test_classes_vocabularies_statistics_and_column_order_are_those_of_training(serve, tables, training, held_out):
    client = serve({held_out: tables("b.csv", HELD_OUT), training: tables("a.csv", TRAIN)})
    ages, sizes = np.array([20, 30, 70]), np.array([1, 2, 6])
    expected = [([40, 10] - ages.mean()) / ages.std(), [1, 2], ([4, 3] - sizes.mean()) / sizes.std()]
    features, labels = client.peek(held_out)
    np.testing.assert_allclose(features.T, expected, rtol=1e-6)
    assert (labels.tolist(), client.pipelines()[held_out].classes) == ([1, 2], ["bird", "cat", "dog"])


def test_items_on_request_are_prepared_as_in_training(serve, tables):
    train = tables("a.csv", "b,a\n1,10\n3,30\n", fs.Standardize())
    client = serve({"train": train, "predict": replace(train, source=fs.OnRequest())})
    (batch,) = client.load("predict", [[{"a": 20, "b": 5}]])
    assert batch.features.tolist() == [[3, 0]]


def test_the_parts_of_a_split_tell_which_pipeline_trains(serve):
    source, parts = fs.Rows([{"x": number} for number in range(50)]), {"train": 0.8, "test": 0.2}
    takes = {"fit": "train", "score": "test"}
    client = serve({n: fs.Pipeline(source, [fs.Standardize()], split=fs.Split(parts, t)) for n, t in takes.items()})
    trained_on = [int(key.split(":")[1]) for key in client.keys("fit", range(client.pipelines()["fit"].num_samples))]
    assert client.pipelines()["score"].statistics["x"]["mean"] == pytest.approx([np.mean(trained_on)])


def test_each_fold_goes_with_its_own_training_pipeline(serve):
    def fold(*values):
        return fs.Pipeline(fs.Rows([{"x": value} for value in values]), [fs.Standardize()], features="x")

    folds = {"train_1": fold(0, 2), "train_2": fold(10, 12), "val_1": fold(4), "val_2": fold(4)}
    client = serve(folds)
    assert [client.peek(name).features.tolist() for name in ("val_1", "val_2")] == [[3], [-7]]
    with pytest.raises(fs.PipelineError, match='Give the step in "test" a `fit_from`'):
        serve(folds | {"test": fold(4)})


def test_a_folder_that_lacks_a_class_keeps_the_labels_also_within_other_sources(serve, tmp_path):
    lacking = photos(tmp_path / "b", "cat", "dog")
    client = serve(
        {
            "train": fs.Pipeline(photos(tmp_path / "a", "bird", "cat", "dog")),
            "val": fs.Pipeline(lacking),
            "val_zip": fs.Pipeline(fs.Zip([fs.Rows([{"x": 0}, {"x": 1}]), lacking])),
            "val_mix": fs.Pipeline(fs.Mix([lacking, photos(tmp_path / "c", "cat", "dog")])),
        }
    )
    assert [client.labels(name).tolist() for name in ("val", "val_zip", "val_mix")] == [[1, 2], [1, 2], [1, 2, 1, 2]]


def test_code_that_changes_the_labels_is_given_the_same_numbers(serve, tmp_path):
    steps = [fs.NumpyMap(lambda record: record | {"label": np.eye(3)[record["label"]]})]
    sources = {"train": photos(tmp_path / "a", "bird", "cat", "dog"), "test": photos(tmp_path / "b", "cat", "dog")}
    client = serve({name: fs.Pipeline(source, steps) for name, source in sources.items()})
    assert client.peek("test").labels.tolist() == [[0, 1, 0], [0, 0, 1]]


def test_a_pipeline_that_names_itself_stands_alone(serve, tables):
    with pytest.raises(fs.PipelineError, match=r'"z" is not among those of the pipeline "train".*`classes_from: test`'):
        serve({"train": rows("ab"), "test": rows("bz")})
    assert serve({"train": rows("ab"), "test": rows("bz", classes_from="test")}).labels("test").tolist() == [0, 1]
    own = tables("b.csv", "x\n5\n7\n", fs.Standardize(fit_from="test"))
    client = serve({"train": tables("a.csv", "x\n0\n1\n", fs.Standardize()), "test": own})
    assert client.peek("test").features.tolist() == [[-1], [1]]


def test_where_nothing_says_which_pipeline_trains_a_disagreement_is_refused(serve, tables):
    with pytest.raises(fs.PipelineError, match='"a" and "b" would give the class "y" the labels 1 and 0'):
        serve({"a": rows("xy"), "b": rows("y")})
    one, other = tables("a.csv", "x,y\n0,0\n1,1\n", fs.Standardize()), tables("b.csv", "y,x\n0,5\n1,7\n")
    with pytest.raises(fs.PipelineError, match='would each fit "x"'):
        serve({"a": replace(one, features=None), "b": replace(other, features=None)})
    with pytest.raises(fs.PipelineError, match="in different orders"):
        serve({"a": replace(one, steps=[]), "b": replace(other, steps=[])})


def test_settings_that_contradict_the_training_pipeline_are_refused(serve, tables):
    with pytest.raises(fs.PipelineError, match='the class "b" the labels 1 and 0'):
        serve({"train": rows("ab"), "test": rows("ab", classes=["b", "a"])})
    with pytest.raises(fs.PipelineError, match='the class "2" the labels 1 and 2'):
        serve({"train": rows([0, 1, 2]), "test": rows("02")})
    train = tables("a.csv", TRAIN)
    with pytest.raises(fs.PipelineError, match="in different orders"):
        serve({"train": train, "test": replace(train, features=fs.Stack(["size", "city", "age"]))})


def test_unrelated_pipelines_and_subsets_need_no_setting(serve, tables, tmp_path):
    people = tables("a.csv", TRAIN)
    pipelines = {
        "people": people,
        "quick": replace(people, limit=2),
        "trees": tables("b.csv", "age,height,girth,label\n100,9,1,cat\n300,20,3,oak\n"),
        "pets": fs.Pipeline(photos(tmp_path / "a", "cat", "dog", "fish")),
        "wild": fs.Pipeline(photos(tmp_path / "b", "bear", "cat", "deer")),
    }
    assert list(serve(pipelines).pipelines()) == list(pipelines)


def test_a_state_from_without_the_training_pipeline_holds_only_if_the_samples_are_the_same(serve, tables):
    def resume(text, *steps):
        pipeline = tables("b.csv", text, *steps)
        state = serve({"val": pipeline}).peek("val", 1).state
        client = serve({"train": tables("a.csv", TRAIN, *steps), "val": pipeline})
        client.stream("val", batch_size=1, state=state).close()

    resume("age,city,size,label\n1,Lima,1,bird\n2,Oslo,1,cat\n", fs.Categorical())
    for text, changed in (
        ("age,city,size,label\n1,Lima,1,cat\n2,Oslo,1,dog\n", "labels"),
        ("age,city,size,label\n1,Oslo,1,bird\n2,Oslo,1,cat\n", "values after categorical"),
        ("size,city,age,label\n1,Lima,1,bird\n2,Oslo,1,cat\n", "stacked features"),
    ):
        with pytest.raises(feedline.StateMismatchError, match=f"the samples' {changed} have changed"):
            resume(text, fs.Categorical())
    with pytest.raises(feedline.StateMismatchError, match="values after standardize"):
        resume("age,city,size,label\n1,Lima,1,bird\n2,Oslo,1,cat\n")


def test_a_test_set_may_lack_its_label_but_not_spell_it_otherwise(serve):
    def priced(**row):
        return fs.Pipeline(fs.Rows([row]), labels="price")

    client = serve({"train": priced(x=1, price=2.5), "test": priced(x=1)})
    assert client.peek("test").labels is None
    misspelled = replace(priced(), source=fs.Rows([{"x": 1, "Price": 2.5}], classes_from="train"))
    with pytest.raises(fs.PipelineError, match='unknown field "price"'):
        serve({"train": priced(x=1, price=2.5), "test": misspelled})


def test_a_pipeline_trains_if_a_held_out_one_is_named_after_it(serve):
    pipelines = {"train": rows("ab"), "val": rows("b"), "pets": rows(["cat", "dog"]), "pets_val": rows(["dog"])}
    client = serve(pipelines)
    assert (client.labels("val").tolist(), client.labels("pets_val").tolist()) == ([1], [1])
