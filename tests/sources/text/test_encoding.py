import pytest

from feedline_server.sources.text import files
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from tests.sources.text.serving import refusal, serve

WESTERN = ["for £5", "niño", "“hi” \u2013 it\u2019s", "Søren Kærgård", "20 °C", "€", "São Paulo", "Er sagte „groß“"]
WESTERN += ["µg/m³", "Città è così", "½ cup", "À", "Zoë", "Zoë Noël", "Ação"]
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_a_few_letters_among_many_plain_rows_are_read_rightly(encoding):
    for text in WESTERN:
        assert serve(Csv, table(text, 300).encode(encoding)).columns["text"][-1] == text


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("sign", "€✓→≤")
def test_utf8_that_is_full_of_signs_is_not_taken_for_windows_1252(sign, rows):
    content = "id,mark\n" + "".join(f"{row},{sign}\n" for row in range(rows))
    assert serve(Csv, content).columns["mark"] == [sign] * rows


@pytest.mark.parametrize("cell", ["{},50 €", "{}\xa0€", "£{}.99", "{}°C", "Acme™ blue widget of size {}"])
def test_windows_1252_that_is_full_of_signs_needs_no_setting(cell):
    cells = [cell.format(100 + row) for row in range(30)]
    content = "id;mark\n" + "".join(f"{row};{text}\n" for row, text in enumerate(cells))
    assert serve(Csv, content.encode("cp1252"), dtypes={"mark": "str"}).columns["mark"] == cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_excerpt_never_ends_within_a_character(encoding, monkeypatch):
    monkeypatch.setattr(files, "_SCAN_BYTES", 256)
    for shift in range(4):
        text = "x" * shift + "see 東京 😀 " * 200 + "end"
        assert serve(Jsonl, f'{{"text": "{text}"}}\n'.encode(encoding)).columns["text"] == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_late(encoding):
    assert serve(Csv, table("José", 20_000).encode(encoding)).columns["text"][-1] == "José"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Москва Казань Нижний Новгород", "cp1251"),
        ("東京都 大阪府 京都市 こんにちは", "shift_jis"),
        ("Αθήνα Πάτρα Θεσσαλονίκη", "cp1253"),
    ],
)
def test_text_that_matches_no_encoding_is_refused_until_one_is_set(text, encoding):
    content, line = table(text).encode(encoding), f'{{"text": "{text}"}}\n'.encode(encoding)
    assert refusal(Csv, content).startswith(
        "data.csv: this is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. Set `enc"
    )
    assert "Set `encoding:`" in refusal(Jsonl, line)
    assert "b.json: this is not UTF-8" in refusal(Jsonl, {"a.jsonl": '{"text": "x"}', "b.json": line * 2})
    assert serve(Csv, content, encoding=encoding).columns["text"] == ["plain", text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Łódź Wrocław Gdańsk", "cp1250"),
        ("İstanbul Şişli Muğla", "cp1254"),
        ("Rīga Šiauliai Klaipėda", "cp1257"),
        ("München Köln Düsseldorf", "mac-roman"),
    ],
)
def test_another_latin_code_page_passes_for_windows_1252_until_it_is_set(text, encoding):
    content = table(text).encode(encoding)
    assert "data.csv: encoding Windows-1252" in serve(Csv, content).notes
    assert serve(Csv, content, encoding=encoding).columns["text"] == ["plain", text]


@pytest.mark.parametrize("text", ["São Paulo", "привет", "東京都"])
def test_a_damaged_byte_in_a_utf8_file_is_refused_with_its_line(text):
    start, damaged = table(text).encode(), b"caf\xe9,3\n"
    assert "line 204: the byte 0xE9" in refusal(
        Csv, start + "".join(f"{text},{row}\n" for row in range(200)).encode() + damaged
    )
    assert "line 4: the byte 0xE9" in refusal(Csv, start + damaged, encoding="utf-8")
