import errno
import os
from pathlib import Path
from unittest import mock

import pytest

import feedline
import feedline_server as fs
from feedline_server.api.access import AccessSettings, FileWatcher
from feedline_server.api.addresses import resolve
from feedline_server.api.tokens import TokenFile, UnauthenticatedError

SECRET, OTHER = "c2VjcmV0/c2VjcmV0+c2VjcmV0==", "0123456789abcdef0123"
PATH = Path("tokens")


def tokens_in(text, encoding="utf-8"):
    return TokenFile(PATH, text.encode(encoding))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"{SECRET}", None),
        (f"\ufeff# ours\r\n\r\n  {SECRET}  \r\n{OTHER} train\r\n", None),
        (f"{SECRET} # not a pipeline", None),
        (f"{SECRET}\ttrain validation", {"train", "validation"}),
        (f"{SECRET}\u00a0train, validation,  # and not test", {"train", "validation"}),
        (f'{SECRET} "set #1, large" übung', {"set #1, large", "übung"}),
    ],
)
def test_a_line_is_a_token_and_its_pipelines(text, names):
    tokens = tokens_in(text)
    assert (tokens.scope_of(SECRET).names, tokens.faults) == (names, [])
    for wrong in (None, "", SECRET[:-1], SECRET + "=", SECRET.upper(), "train", "#", "ü"):
        with pytest.raises(UnauthenticatedError):
            tokens.scope_of(wrong)


@pytest.mark.parametrize(
    "line",
    [
        *(f'"{SECRET}"', f"{SECRET},train", f"{SECRET}:train", f"TOKEN={SECRET}", f"{SECRET}#ours", f"{SECRET}\0"),
        *(f"{SECRET} ,", f'{SECRET} ""', f'{SECRET} "train', f"{SECRET} train#ours", f"{SECRET} \ufffd"),
    ],
)
def test_a_doubtful_line_admits_nobody_and_is_named_by_its_number_alone(line):
    tokens = tokens_in(f"{OTHER}\n{line}\n")
    (fault,) = tokens.faults
    assert (fault.startswith("tokens, line 2: "), SECRET in fault, OTHER in fault) == (True, False, False)
    assert tokens.scope_of(OTHER).names is None
    with pytest.raises(UnauthenticatedError):
        tokens.scope_of(SECRET)


@pytest.mark.parametrize("rests", [("", "train"), ("train", "", ""), ("", '"train'), ('"train', "")])
def test_a_token_that_is_listed_twice_counts_on_neither_line(rests):
    tokens = tokens_in("".join(f"{SECRET} {rest}\n" for rest in rests))
    assert (len(tokens), SECRET in "".join(tokens.faults)) == (0, False)
    assert tokens.faults


def test_a_comment_in_another_encoding_does_no_harm():
    tokens = tokens_in(f"# Zoë's\n{SECRET} # für Jürgen", "cp1252")
    assert (tokens.scope_of(SECRET).names, tokens.faults) == (None, [])


def test_a_short_token_and_an_unknown_pipeline_are_warned_of_without_their_words():
    warnings = list(tokens_in(f"hunter2\n{OTHER} {SECRET}\n{SECRET} train").warnings(["train"]))
    assert [doubt.partition(":")[0] for doubt in warnings] == ["tokens, line 1", "tokens, line 2"]
    assert not any(word in doubt for doubt in warnings for word in ("hunter2", SECRET, OTHER))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((b"", "has no token"), (b"# none\n", "has no token"), (None, "No such file")),
        *((SECRET.encode("utf-16"), "UTF-8"), (f'{OTHER}\n"{SECRET}"'.encode(), "line 2")),
    ],
)
def test_a_server_does_not_start_without_its_tokens(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(feedline.InvalidRequestError, match=message):
        fs.serve(tmp_path, token_file=tmp_path / "tokens")


def test_a_half_written_file_is_not_taken_up(tmp_path):
    (path := tmp_path / "tokens").write_text(OTHER)
    watcher = FileWatcher(path)
    for written in ("", SECRET, f"{SECRET} train"):
        path.write_text(written)
        assert not watcher.poll()
    assert [watcher.poll(), watcher.poll()] == [True, False]
    assert TokenFile(path, watcher.snapshots[0].content).scope_of(SECRET).names == {"train"}


def test_running_out_of_file_descriptors_neither_revokes_a_token_nor_hides_an_edit(tmp_path):
    (path := tmp_path / "tokens").write_text(OTHER)
    watcher = FileWatcher(path)
    with mock.patch.object(Path, "read_bytes", side_effect=OSError(errno.EMFILE, os.strerror(errno.EMFILE))):
        assert [watcher.poll(), watcher.poll()] == [False, False]
        os.truncate(path, 1)
        assert [watcher.poll(), watcher.poll(), watcher.snapshots[0].content] == [False, True, b""]


def test_beyond_loopback_something_must_keep_strangers_out():
    for access in (AccessSettings(), AccessSettings(PATH), AccessSettings(tls_cert=PATH, tls_key=PATH)):
        with pytest.raises(feedline.InvalidRequestError, match="--insecure"):
            resolve("0.0.0.0", access)
        assert resolve("0.0.0.0", access.changed(insecure=True)).is_unspecified
    for access in (AccessSettings(PATH, PATH, PATH), AccessSettings(None, PATH, PATH, PATH)):
        assert resolve("0.0.0.0", access).is_unspecified
    assert resolve("127.0.0.1", AccessSettings(PATH)).is_loopback
