import pytest

from feedline_server.sources.text import Csv
from tests.sources.text.serving import refusal, serve

WESTERN = [
    "for £5",
    "µg/m³",
    "Città è così",
    "niño",
    "½ cup",
    "“hi” \u2013 it\u2019s",
    "Søren Kærgård",
    "20 °C",
    "€",
    "À",
    "Zoë Noël",
    "Er sagte „groß“",
]


def table(text, plain_rows=1):
    return "text,n\n" + "plain,1\n" * plain_rows + f"{text},2\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8"])
@pytest.mark.parametrize("text", WESTERN)
def test_western_text_needs_no_setting(text, encoding):
    assert serve(Csv, table(text).encode(encoding)).columns["text"] == ["plain", text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_late(encoding):
    assert serve(Csv, table("José", 20_000).encode(encoding)).columns["text"][-1] == "José"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Łódź Wrocław Gdańsk", "cp1250"),
        ("İstanbul Şişli Muğla", "cp1254"),
        ("Rīga Šiauliai Klaipėda", "cp1257"),
        ("привет", "cp1251"),
        ("東京都", "shift_jis"),
    ],
)
def test_another_code_page_is_refused_until_it_is_set(text, encoding):
    content = table(text).encode(encoding)
    assert "line 3: the byte" in refusal(Csv, content)
    assert serve(Csv, content, encoding=encoding).columns["text"] == ["plain", text]


def test_a_file_that_turns_to_utf8_late_is_refused():
    assert "is not UTF-8" in refusal(Csv, table("é").encode("cp1252") + b"plain,1\n" * 20_000 + "é,3\n".encode())
