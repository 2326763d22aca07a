from pathlib import Path

import pytest

import feedline
import feedline_server as fs
from feedline_server.access import Access, StrangerError
from feedline_server.access.tokens import Tokens
from feedline_server.access.watched import Watched
from feedline_server.addresses import resolve

SECRET, OTHER = "c2VjcmV0/c2VjcmV0+c2VjcmV0==", "0123456789abcdef0123"
PATH = Path("tokens")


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
    tokens = Tokens(PATH, text.encode())
    assert tokens.scope_of(SECRET).names == names
    for wrong in (None, "", SECRET[:-1], SECRET + "=", SECRET.upper(), "train", "#", "ü"):
        with pytest.raises(StrangerError):
            tokens.scope_of(wrong)


@pytest.mark.parametrize(
    "line",
    [
        *(f'"{SECRET}"', f"{SECRET},train", f"{SECRET}:train", f"TOKEN={SECRET}", f"{SECRET}#ours", f"{SECRET}\0"),
        *(f"{SECRET} ,", f'{SECRET} ""', f'{SECRET} "train', f"{SECRET} train#ours", f"{OTHER} {SECRET}"),
    ],
)
def test_a_doubtful_line_is_refused_by_its_number_and_never_quoted(line):
    with pytest.raises(feedline.InvalidRequestError, match="tokens, line 2: ") as caught:
        Tokens(PATH, f"{OTHER}\n{line}\n".encode())
    assert SECRET not in str(caught.value)
    assert OTHER not in str(caught.value)


def test_a_short_token_and_an_unknown_pipeline_are_warned_of_without_their_words():
    doubts = list(Tokens(PATH, f"hunter2\n{OTHER} {SECRET}\n{SECRET} train".encode()).doubts(["train"]))
    assert [doubt.partition(":")[0] for doubt in doubts] == ["tokens, line 1", "tokens, line 2"]
    assert not any(word in doubt for doubt in doubts for word in ("hunter2", SECRET, OTHER))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has no token"), (b"# none\n", "has no token"), (SECRET.encode("utf-16"), "UTF-8"), (None, "No such file")],
)
def test_a_server_does_not_start_without_its_tokens(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(feedline.InvalidRequestError, match=message):
        fs.serve(tmp_path, token_file=tmp_path / "tokens")


def test_a_half_written_file_is_not_taken_up(tmp_path):
    (path := tmp_path / "tokens").write_text(OTHER)
    watched = Watched([path], lambda contents: Tokens(path, contents[0]), logs=False)
    for written in ("", SECRET, f"{SECRET} train"):
        path.write_text(written)
        assert not watched.look()
    assert [watched.look(), watched.look()] == [True, False]
    assert watched.value.scope_of(SECRET).names == {"train"}


def test_beyond_loopback_something_must_keep_strangers_out(caplog):
    for access in (Access(), Access(tls_cert=PATH, tls_key=PATH)):
        with pytest.raises(feedline.InvalidRequestError, match="--insecure"):
            resolve("0.0.0.0", access, insecure=False)
        assert resolve("0.0.0.0", access, insecure=True).is_unspecified
    for access in (Access(PATH, PATH, PATH), Access(None, PATH, PATH, PATH)):
        assert resolve("0.0.0.0", access, insecure=False).is_unspecified
    assert resolve("127.0.0.1", Access(PATH), insecure=False).is_loopback
    assert not caplog.text
    assert resolve("0.0.0.0", Access(PATH), insecure=False).is_unspecified
    assert "unencrypted" in caplog.text
