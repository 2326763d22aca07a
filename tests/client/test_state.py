import pytest

import feedline
import feedline_server as fs
from tests.folders import file_of, noise, save


@pytest.fixture
def state(client):
    return next(client.stream(batch_size=10, seed=5)).state


def test_a_state_of_format_1_resumes_at_the_same_samples(serve, tmp_path):
    for number in range(6):  # Uncompressed, so that the files' sizes do not depend on Pillow's version.
        save(tmp_path / "ab"[number % 2] / f"{number}.bmp")
    state = {
        "version": 1,
        "num_samples": 6,
        "order": {
            "labels": "e81b026165b590152086347c",
            "names": "28601718e2f0a14ccc95c200",
            "sizes": "21df6f0bea04ab16489ce7be",
        },
        "seed": "11",
        "shuffle": True,
        "epoch": 2,
        "position": 2,
    }
    batch = next(serve(tmp_path).stream(batch_size=6, epochs=3, state=state))
    assert (batch.epoch, batch.ids.tolist()) == (2, [2, 5, 0, 3])


def test_the_arguments_set_the_end_so_a_finished_run_can_be_extended(client):
    *_, last = client.stream(batch_size=20, epochs=2)
    assert list(client.stream(batch_size=20, epochs=2, state=last.state)) == []
    extended = client.stream(batch_size=20, epochs=3, state=last.state)
    assert (len(extended), [batch.epoch for batch in extended]) == (6, [2, 2])


def test_with_drop_a_state_too_near_the_end_goes_on_in_the_next_epoch(client, state):
    batches = client.stream(batch_size=35, epochs=2, remainder="drop", state=state)
    assert [(batch.epoch, len(batch.ids)) for batch in batches] == [(1, 35)]


def test_other_steps_are_allowed(serve, client, folder, state):
    larger = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(12)]))
    expected, batch = (next(each.stream(batch_size=4, state=state)) for each in (client, larger))
    assert (batch.ids.tolist(), batch.features.shape) == (expected.ids.tolist(), (4, 12, 12, 3))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda path: path.unlink(), "saved for 40 samples, and there are now 39"),
        (lambda path: path.rename(path.with_name("0003b.png")), "names have changed"),
        (lambda path: save(path, noise(50, 50)), "sizes have changed"),
        (lambda path: (path.parent.parent / "an empty class").mkdir(), "labels have changed"),
    ],
)
def test_changed_samples_are_refused_with_the_reason(serve, folder, state, change, reason):
    change(file_of(folder, 3))
    with pytest.raises(feedline.StateMismatchError, match=reason):
        serve(folder).stream(batch_size=4, state=state)


@pytest.mark.parametrize("conflict", [{"seed": 6}, {"shuffle": False}, {"first_epoch": 1}])
def test_arguments_that_contradict_the_state_are_refused(client, state, conflict):
    client.stream(batch_size=4, state=state, seed=5, shuffle=True)
    with pytest.raises(feedline.StateMismatchError, match=next(iter(conflict))):
        client.stream(batch_size=4, state=state, **conflict)


def test_a_damaged_or_newer_state_is_refused(client, state):
    lacking = [{key: value for key, value in state.items() if key != absent} for absent in {*state} - {"content"}]
    for damaged in ["text", *lacking, state | {"position": 40}, state | {"epoch": 1.5}, state | {"order": 3}]:
        with pytest.raises(feedline.InvalidRequestError, match="state"):
            client.stream(batch_size=4, state=damaged)
    with pytest.raises(feedline.StateMismatchError, match="format version 2"):
        client.stream(batch_size=4, state=state | {"version": 2})


def test_a_refused_state_of_the_first_release_is_told_the_reason_and_the_upgrade_step(client, state):
    state = state | {"epoch": 3, "order": state["order"] | {"labels": "other"}}
    released = {key: value for key, value in state.items() if key != "content"}
    with pytest.raises(feedline.StateMismatchError, match=r"earlier release.*classes are numbered.*first_epoch=3"):
        client.stream(batch_size=4, epochs=4, state=released)
    with pytest.raises(feedline.StateMismatchError, match=r"labels have changed\. Serve the data as it was"):
        client.stream(batch_size=4, epochs=4, state=state)
