import warnings

import pytest

import feedline
import feedline_server as fs
from tests.folders import file_of, numbered_folder, numbers_in, save
from tests.processes import metric

quiet = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")


def spoiled(folder, numbers, **options):
    for number in numbers:
        file_of(folder, number).write_bytes(b"")
    return fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], shuffle=False, **options)


@pytest.mark.parametrize(("remainder", "valid"), [("keep", [1, 1, 1]), ("pad", [1, 1, 0, 1]), ("drop", [1, 1, 0, 1])])
def test_a_bad_sample_is_left_out_or_replaced_and_is_warned_about_once(serve, folder, remainder, valid):
    client = serve(spoiled(folder, [2]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch, *_ = [*client.stream(batch_size=4, epochs=2, remainder=remainder), *client.stream(batch_size=4)]
    assert batch.valid.tolist() == valid
    assert numbers_in(batch.features)[2] == batch.ids[2] != 2
    (error,) = batch.errors
    assert (error.row, error.id, error.key, error.reason) == (2, 2, "class0/0002.png", "empty")
    (warning,) = [warning for warning in caught if warning.category is feedline.BadSampleWarning]
    assert f"'class0/0002.png': {error.cause}" in str(warning.message)
    assert metric(client.server, "bad_samples_total", reason="empty") == 3


@quiet
def test_four_bad_files_of_a_hundred_leave_96_rows(serve, tmp_path):
    stream = serve(spoiled(numbered_folder(tmp_path, 100), bad := [5, 34, 35, 99])).stream(batch_size=8)
    assert [number for images, _ in stream for number in numbers_in(images)] == sorted({*range(100)} - {*bad})


def test_on_error_fail_raises_at_the_batch_that_has_the_sample(serve, folder):
    stream = serve(spoiled(folder, [9], on_error="fail")).stream(batch_size=4)
    assert [next(stream).step, next(stream).step] == [0, 1]
    with pytest.raises(feedline.BadDataError, match=r"class0/0009\.png"):
        next(stream)
    assert stream.state_dict()["position"] == 8


@quiet
@pytest.mark.parametrize(
    ("bad", "fraction", "fails"), [(10, 0.05, False), (11, 0.05, True), (12, 0.3, False), (13, 0.3, True)]
)
def test_a_stream_fails_above_both_ten_and_the_fraction_in_one_epoch(serve, folder, bad, fraction, fails):
    stream = serve(spoiled(folder, range(bad), max_bad_fraction=fraction)).stream(batch_size=4, epochs=2)
    if fails:
        with pytest.raises(feedline.BadDataError, match=f"{bad} of this stream's 40 samples"):
            list(stream)
    else:
        assert sum(len(batch.errors) for batch in stream) == 2 * bad


@quiet
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_thousand_in_a_row_fail_whatever_the_fraction(serve, tmp_path, interrupted):
    good = save(tmp_path / "good.png").read_bytes()
    for number in range(2000):
        (tmp_path / f"{number:04}.png").write_bytes(good if number > 1000 or (interrupted and number == 599) else b"")
    pipeline = fs.Pipeline(fs.ImageFolder(tmp_path), [fs.Resize(4)], shuffle=False, max_bad_fraction=1)
    stream = serve(pipeline).stream(batch_size=300)
    if interrupted:
        assert sum(len(batch.errors) for batch in stream) == 1000
    else:
        with pytest.raises(feedline.BadDataError, match=r"1,000 samples in a row.*0999\.png"):
            list(stream)


def test_with_no_readable_sample_there_is_no_filler(serve, folder):
    with pytest.raises(feedline.BadDataError, match="no readable sample was found among 40"):
        serve(spoiled(folder, range(40))).peek()
