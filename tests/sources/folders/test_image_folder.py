"""Image folders as people have them. What becomes of each kind of image file is tested with the kernels."""

import os

import pytest

import feedline
import feedline_server as fs
from tests.folders import noise, save


@pytest.fixture
def tree(tmp_path):
    def make(*names):
        for name in names:
            save(tmp_path / name, format="JPEG")
        return tmp_path

    return make


def labelled(client, name="train"):
    """The label of each file."""
    labels = client.labels(name)
    return dict(zip(client.keys(name, range(len(labels))), labels.tolist(), strict=True))


def test_litter_is_neither_class_nor_sample_and_is_counted(serve, tree):
    root = tree("cat/a.jpg", "dog/b.JPEG", ".ipynb_checkpoints/a.jpg", "cat/.ipynb_checkpoints/a.jpg", "cat/._a.jpg")
    tree("__MACOSX/cat/a.jpg", "dog/Thumbs.db", "dog/@eaDir/b.jpg", "dog/b.JPEG~", "dog/b.jpg.bak")
    (root / "annotations").mkdir()
    (root / "annotations/a.xml").write_text("<a/>")
    os.mkfifo(root / "cat/pipe.jpg")
    client = serve(root)
    assert labelled(client) == {"cat/a.jpg": 0, "dog/b.JPEG": 1}
    assert client.pipelines()["train"].classes == ["cat", "dog"]
    assert "ignored: 8 hidden or system, 1 .xml, 1 .jpg" in client.server.summary


def test_ids_follow_the_sorted_relative_paths(serve, tree):
    names = ["a/x.jpg", "a/x/1.jpg", "a/x-1.jpg", "a-b/x.jpg", "a/y.jpg", "B/x.jpg", "é/x.jpg", "a/x0.jpg"]
    assert list(labelled(serve(tree(*names))).items()) == [
        (name, ["B", "a", "a-b", "é"].index(name.split("/")[0])) for name in sorted(names)
    ]


def test_numbered_classes_sort_as_numbers(serve, tree):
    names = {f"{number}/a.jpg": number for number in range(12)}
    assert labelled(serve(tree(*names))) == names


def test_the_summary_says_when_a_folders_number_is_not_its_label(serve, tree):
    assert "folder 1 is label 0" in serve(tree("1/a.jpg", "2/a.jpg")).server.summary


def test_classes_can_be_given(serve, tree):
    root = tree("cat/a.jpg", "dog/a.jpg")
    client = serve(fs.Pipeline(fs.ImageFolder(root, classes=["dog", "bird", "cat"])))
    assert labelled(client) == {"cat/a.jpg": 2, "dog/a.jpg": 0}
    with pytest.raises(fs.PipelineError, match='the class "cat" is not among'):
        serve(fs.Pipeline(fs.ImageFolder(root, classes=["dog"])))


def test_an_empty_class_keeps_its_label(serve, tree, caplog):
    root = tree("a/1.jpg", "b/.DS_Store", "c/1.jpg")
    assert labelled(serve(root)) == {"a/1.jpg": 0, "c/1.jpg": 2}
    assert "no images, and still take a label: b" in caplog.text


def test_labels_mean_the_same_in_a_split_that_lacks_a_class(serve, tree):
    client = serve(tree("train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/c/1.jpg"))
    assert labelled(client, "val") == {"c/1.jpg": 2}
    assert client.pipelines()["val"].classes == ["a", "b", "c"]


def test_a_class_that_only_validation_has_is_named(serve, tree):
    with pytest.raises(fs.PipelineError, match=r'^val: .*"zebra" is not among those of the pipeline "train"'):
        serve(tree("train/a/1.jpg", "val/a/1.jpg", "val/zebra/1.jpg"))


def test_images_without_class_folders_have_no_labels(serve, tree, caplog):
    client = serve(tree("1.jpg", "2.jpg"))
    images, labels = client.peek()
    assert (images.shape, labels, client.labels()) == ((2, 8, 8, 3), None, None)
    assert "labels" not in caplog.text


def test_an_unlabelled_split_beside_a_labelled_one_is_warned_about(serve, tree, caplog):
    assert serve(tree("train/a/1.jpg", "test/1.jpg")).peek("test").labels is None
    assert "To attach labels" in caplog.text


def test_an_image_beside_the_class_folders_is_named(serve, tree):
    root = tree("a/1.jpg", "stray.jpg")
    with pytest.raises(fs.PipelineError, match=r'"stray\.jpg" lies beside the class folders'):
        serve(root)
    assert len(serve(fs.Pipeline(fs.ImageFolder(root, classes=[]))).peek().ids) == 2


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["Train", "valid", "TEST"], ["train", "valid", "test"]),
        (["Split-train", "Split-eval"], ["train", "eval"]),
        (["training_set", "testSet", "dev"], ["train", "dev", "test"]),
        (["seg_train", "seg_test"], ["train", "test"]),
        (["train2017", "val2017"], ["train", "val"]),
        (["validation"], ["validation"]),
    ],
)
def test_splits_are_recognized_and_only_train_is_shuffled(serve, tree, folders, names):
    pipelines = serve(tree(*(f"{folder}/{cls}/1.jpg" for folder in folders for cls in "ab"))).pipelines()
    found = [(name, info.num_samples, info.shuffle, info.classes) for name, info in pipelines.items()]
    assert found == [(name, 2, name == "train", ["a", "b"]) for name in names]


@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["bullet_train", "test_tube"]])
def test_classes_that_sound_like_splits_stay_classes(serve, tree, classes):
    assert serve(tree(*(f"{name}/1.jpg" for name in classes))).pipelines()["train"].classes == classes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.jpg", "dog/1.jpg", "test/1.jpg"], 'whether "test" is a split'),
        (["train/a/1.jpg", "test1/1.jpg", "test2/1.jpg"], 'both "test1" and "test2"'),
        (["train/train/a/1.jpg", "train/val/a/1.jpg"], "look like splits, not classes"),
        (["pets/cat/1.jpg", "pets/dog/1.jpg"], 'all images lie under "pets"'),
    ],
)
def test_splits_are_never_merged_or_taken_for_classes(serve, tree, names, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(tree(*names))


def test_images_outside_the_splits_are_warned_about(serve, tree, caplog):
    serve(tree("train/a/1.jpg", "val/a/1.jpg", "extra/1.jpg", "cover.jpg"))
    assert "belong to no split: extra, cover.jpg" in caplog.text


@pytest.mark.parametrize("folders", [("images", "masks"), ("train/Images", "train/annotations")])
def test_images_and_masks_are_not_two_classes_and_the_offered_yaml_works(serve, tree, tmp_path_factory, folders):
    with pytest.raises(fs.PipelineError, match="not like two classes") as caught:
        serve(tree(*(f"{folder}/1.png" for folder in folders)))
    (offered := tmp_path_factory.mktemp("elsewhere") / "pipelines.yaml").write_text(str(caught.value).split("\n\n")[1])
    assert [array.shape for array in serve(offered).peek()] == [(1, 256, 256, 3), (1, 256, 256)]


def test_the_content_decides_for_a_file_without_a_known_extension(serve, tree):
    root = tree("a/00017", "a/photo.jpg_large")
    (root / "a/README").write_text("words")
    assert list(labelled(serve(root))) == ["a/00017", "a/photo.jpg_large"]


def test_links_are_followed_but_not_in_circles_and_a_broken_one_is_a_bad_sample(serve, tree):
    root = tree("data/a/1.jpg", "elsewhere/2.jpg") / "data"
    (root / "b").symlink_to(root.parent / "elsewhere")
    (root / "a/up").symlink_to(root)
    (root / "a/gone.jpg").symlink_to("nowhere")
    client = serve(root)
    assert labelled(client) == {"a/1.jpg": 0, "a/gone.jpg": 0, "b/2.jpg": 1}
    with pytest.warns(feedline.BadSampleWarning, match="a link to a file that does not exist"):
        client.peek()


def test_a_link_to_a_folder_that_is_gone_is_an_error_and_shifts_no_label(serve, tree):
    root = tree("a/1.jpg", "c/1.jpg")
    (root / "b").symlink_to("unmounted")
    with pytest.raises(fs.PipelineError, match="b: this link leads nowhere"):
        serve(root)


def test_a_class_is_the_same_however_its_accents_are_spelled(serve, tree):
    client = serve(tree("train/a/1.jpg", "train/caf\u00e9/1.jpg", "val/cafe\u0301/1.jpg"))
    assert client.labels("val").tolist() == [1]


def test_a_name_that_is_not_utf_8_is_served(serve, tree):
    try:
        root = tree(os.fsdecode(b"caf\xe9/\xff.jpg"))
    except OSError:
        pytest.skip("this file system allows only UTF-8 names")
    client = serve(root)
    assert (labelled(client), client.peek().valid.all()) == ({r"caf\xe9/\xff.jpg": 0}, True)


@pytest.mark.parametrize("kernel", [None, "reference"])
@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_damaged_files_are_bad_wherever_the_crop_falls(serve, tmp_path, kernel):
    whole = save(tmp_path / "whole.jpg", noise(200, 200)).read_bytes()
    contents = {"cut.jpg": whole[:-500], "empty.jpg": b"", "text.jpg": b"<html>", "trailer.jpg": whole + b"more"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for batch in serve(fs.Pipeline(fs.ImageFolder(tmp_path), [fs.RandomCrop(8)]), kernel=kernel).stream(
        batch_size=5, epochs=10
    ):
        assert {error.key for error in batch.errors} == {"cut.jpg", "empty.jpg", "text.jpg"}


def test_a_folder_without_images_says_what_it_has(serve, tmp_path):
    with pytest.raises(fs.PipelineError, match=r"no images here.*Found no files at all"):
        serve(tmp_path)
    for name in ("a.doc", "b.doc", "c.pdf"):
        (tmp_path / name).write_text("")
    with pytest.raises(fs.PipelineError, match=r"2 \.doc, 1 \.pdf"):
        serve(tmp_path)
