import re

import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.sources.text import Csv, Jsonl
from tests.sources.text.serving import refusal, serve

WESTERN = ["for £5", "niño", "“hi” \u2013 it\u2019s", "Søren Kærgård", "20 °C", "€", "São Paulo", "Er sagte „groß“"]
# So few letters may as well be in another code page.
DOUBTFUL = ["µg/m³", "Città è così", "½ cup", "À", "Zoë", "Zoë Noël", "Ação"]
SHORT_FILES = {
    "Portuguese": "cidade;habitantes\nSão Paulo;12\nBrasília;3\nMaceió;1\nJoão Pessoa;1\n",
    "Danish": "by;indbyggere\nKøbenhavn;6\nÅrhus;3\nNæstved;1\nHillerød;1\n",
}


def table(text, plain_rows=1):
    return "text,n\n" + "plain,1\n" * plain_rows + f"{text},2\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8"])
@pytest.mark.parametrize("text", WESTERN)
def test_western_text_needs_no_setting(text, encoding):
    assert serve(Csv, table(text).encode(encoding)).columns["text"] == ["plain", text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("language", SHORT_FILES)
def test_a_short_file_keeps_its_letters(language, encoding):
    names = [line.partition(";")[0] for line in SHORT_FILES[language].splitlines()]
    assert serve(Csv, SHORT_FILES[language].encode(encoding)).columns[names[0]] == names[1:]


@pytest.mark.parametrize("text", DOUBTFUL)
def test_a_few_letters_are_read_rightly_or_refused(text):
    for encoding in "utf-8", "utf-16", "utf-16-le":
        assert serve(Csv, table(text, 300).encode(encoding)).columns["text"][-1] == text
    content = table(text).encode("cp1252")
    try:
        served = serve(Csv, content)
    except PipelineError as error:
        served = "Set `encoding:`" in str(error) and serve(Csv, content, encoding="cp1252")
    assert served.columns["text"] == ["plain", text]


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
        ("München Köln Düsseldorf", "mac-roman"),
    ],
)
def test_another_code_page_is_refused_until_it_is_set(text, encoding):
    content = table(text).encode(encoding)
    assert re.search("line 3: the byte .* Set `encoding:`", refusal(Csv, content))
    assert "Set `encoding:`" in refusal(Jsonl, f'{{"text": "{text}"}}\n'.encode(encoding))
    assert serve(Csv, content, encoding=encoding).columns["text"] == ["plain", text]


@pytest.mark.parametrize("text", ["São Paulo", "привет", "東京都"])
def test_one_damaged_byte_does_not_garble_a_utf8_file(text):
    assert "line 4: the byte 0xE9" in refusal(Csv, table(text).encode() + b"caf\xe9,3\n")


def test_a_file_that_turns_to_utf8_late_is_refused():
    assert "is not UTF-8" in refusal(Csv, table("é").encode("cp1252") + b"plain,1\n" * 20_000 + "é,3\n".encode())
