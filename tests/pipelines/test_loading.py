"""Pipeline files."""

import enum
import re

import pytest

import feedline_server as fs
from feedline_server.pipelines.loading import load

FORMAT_1 = """\
version: 1
x-source: &photos {type: image_folder, path: photos}
pipelines:
  train:
    source: *photos
    steps:
      - random_resized_crop: {size: 16, scale: [0.5, 1], ratio: [1, 2]}
      - random_crop: {size: [12, 10], padding: 1}
      - random_flip
    max_bad_fraction: 1e-2
  validation:
    source: {<<: *photos, classes_from: train}
    steps: [{resize: {short_side: 12}}, {center_crop: 8}]
    shuffle: no
    on_error: fail
    features: [image]
    labels: label
"""

IN_PYTHON = """\
import feedline_server as fs
from beside import SIZE

pipelines = {
    "train": fs.Pipeline(
        fs.ImageFolder("photos"),
        (fs.RandomResizedCrop(SIZE, scale=(0.5, 1), ratio=(1, 2)), fs.RandomCrop((12, 10), padding=1), fs.RandomFlip()),
        max_bad_fraction=0.01,
    ),
    "validation": fs.Pipeline(
        fs.ImageFolder("photos", classes_from="train"),
        [fs.Resize(short_side=12), fs.CenterCrop(8)],
        shuffle=False, on_error="fail", features=["image"], labels="label",
    ),
}
if __name__ == "__main__":
    raise SystemExit("the file was run as a script")
"""


def test_yaml_and_python_define_the_same_pipelines_with_paths_relative_to_the_file(serve, folder, tmp_path):
    for name, text in {"p.yaml": FORMAT_1, "p.py": IN_PYTHON, "beside.py": "SIZE = 16"}.items():
        (tmp_path / name).write_text(text)
    from_yaml, from_python = serve(tmp_path / "p.yaml"), serve(tmp_path / "p.py")
    assert from_yaml.pipelines() == from_python.pipelines()
    assert from_yaml.peek("train").features.shape == (8, 12, 10, 3)
    assert from_python.peek("validation").features["image"].shape == (8, 8, 8, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it_is_the_same(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text(FORMAT_1)
    (tmp_path / "b.YML").write_text(FORMAT_1, encoding, newline="\r\n")
    assert load(tmp_path / "a.yaml") == load(tmp_path / "b.YML")


def test_null_labels_are_no_labels(serve, folder, tmp_path):
    (tmp_path / "p.yaml").write_text(FORMAT_1.replace("labels: label", "labels: null") + "---\n")
    assert serve(tmp_path / "p.yaml").peek("validation").labels is None


def test_class_names_stay_as_typed(tmp_path):
    names = ["no", "yes", "007", "1", "2024_01", "12:30", "2024-01-01"]
    (path := tmp_path / "p.yaml").write_text(
        f"pipelines: {{t: {{source: {{type: image_folder, path: 2024, classes: [{', '.join(names)}]}}}}}}"
    )
    source = load(path).definitions["t"].source
    assert (list(source.classes), str(source.path)) == (names, "2024")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "random_resized_crop",
            "random_resize_crop",
            'train.steps[0]: unknown step "random_resize_crop"; did you mean "random_resized_crop"?',
        ),
        ("{size: 16,", "{szie: 16,", 'train.steps[0]: unknown option "szie"; did you mean "size"?'),
        ("{size: 16,", "{", "train.steps[0].size is required"),
        ("size: 16", "size: -3", "train.steps[0].size: expected a whole number of pixels"),
        ("size: 16", "size: true", "train.steps[0].size: expected a whole number of pixels"),
        ("[0.5, 1]", "[8, 100]", "train.steps[0]: scale must be"),
        ("{short_side: 12}", "{}", "validation.steps[0]: resize needs either size or short_side"),
        ("image_folder", "images_folder", 'train.source: unknown source type "images_folder"; did you mean'),
        ("shuffle: no", "shufle: no", 'validation: unknown option "shufle"; did you mean "shuffle"?'),
        ("on_error: fail", "on_error: skip", "validation.on_error: expected 'fill' or 'fail', not 'skip'"),
        ("1e-2", "5", "train.max_bad_fraction: expected less than or equal to 1, not 5"),
        ("  validation:", "  train:", 'line 11: "train" is given twice'),
        ("    shuffle", "\tshuffle", "line 14: found character '\\t' that cannot start any token; indent with spaces"),
        ("pipelines:", "pipeline:", 'unknown key "pipeline"; did you mean "pipelines"?'),
        ("shuffle: no", "classes: [a]", 'validation: "classes" is an option of the source'),
        ("[{resize: {short_side: 12}}, {center_crop: 8}]", "random_flip", "validation.steps: expected a list"),
        ("shuffle: no", "shuffle: !!bool maybe", "not valid YAML"),
        ("version: 1", "x-a: &a [1, *a]", "line 1: the alias *a lies within its own anchor"),
        ("version: 1", "x-a: &a {<<: *a}", "line 1: the alias *a lies within its own anchor"),
        ("version: 1", f"x-a: [&a {'[' * 60}{']' * 60}, {'[' * 60}*a{']' * 60}]", "line 1: values are nested more"),
        ("version: 1", "version: 2", "the file has format version 2"),
        (FORMAT_1, "", "expected a line `pipelines:`"),
        ("version: 1", "version: !!python/name:os.getcwd ''", "line 1: could not determine a constructor"),
    ],
)
def test_a_mistake_in_yaml_is_located(tmp_path, old, new, message):
    (path := tmp_path / "p.yaml").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(fs.PipelineError, match="^" + re.escape(f"{path}: {message}")):
        load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nfs.Resize(0)", "line 3: Resize.size: expected a whole number"),
        (
            "fs.Pipeline(fs.ImageFolder('.'), [fs.RandomFlip])",
            "line 2: Pipeline.steps[0]: expected a step, not its class",
        ),
        ("1 / 0", "line 2: ZeroDivisionError"),
        ("def", "line 2: SyntaxError"),
        ("pipes = {}", "the file must define a dict `pipelines`"),
        ("pipelines = []", "`pipelines` must map at least one name"),
    ],
)
def test_a_mistake_in_python_is_located(tmp_path, text, message):
    (path := tmp_path / "p.py").write_text(f"import feedline_server as fs\n{text}")
    with pytest.raises(fs.PipelineError, match="^" + re.escape(f"{path}: {message}")):
        load(path)


@pytest.mark.parametrize(
    "define",
    [
        lambda value: fs.RandAugment(num_ops=value),
        lambda value: fs.RandAugment(magnitude=value),
        lambda value: fs.FieldOptions("mask", fill=value),
    ],
)
def test_an_enum_is_a_whole_number_only_if_its_value_is(define):
    choice = enum.Enum("Choice", {"THREE": 3, "BILINEAR": "bilinear"})
    assert define(choice.THREE) == define(3)
    with pytest.raises(ValueError, match=r"valid (integer|number).*bilinear"):
        define(choice.BILINEAR)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"classes_from": "trian"}, {}, 'classes_from: unknown pipeline "trian"; did you mean "train"'),
        ({}, {"labels": "lable"}, 'labels: unknown field "lable"; did you mean "label"'),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(serve, folder, source, options, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(fs.ImageFolder(folder, **source), [fs.Resize(4)], **options))


def test_pipelines_that_take_their_classes_from_each_other_are_refused(serve, folder):
    with pytest.raises(fs.PipelineError, match="in a circle: a → b → a"):
        serve({name: fs.Pipeline(fs.ImageFolder(folder, classes_from=other)) for name, other in ("ab", "ba")})
