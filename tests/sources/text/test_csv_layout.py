import gzip
from pathlib import Path

import pytest

from feedline_server.sources.text import dialect, files, tokenizer
from feedline_server.sources.text.csv import Csv
from tests.sources.text.serving import blocks_of, refusal, serve

CLEAN = "name,size,count\nZoë,1.5,1\nBob,2.25,2\nCy,-3,30\n"
COLUMNS = {"name": ["Zoë", "Bob", "Cy"], "size": [1.5, 2.25, -3.0], "count": [1, 2, 30]}
HEADER, BODY = CLEAN.split("\n", 1)

SAME_AS_CLEAN = {
    "clean": (CLEAN, ""),
    "byte-order mark": ("\ufeff" + CLEAN, ""),
    "CRLF": (CLEAN.replace("\n", "\r\n"), ""),
    "CR": (CLEAN.replace("\n", "\r"), ""),
    "CR CR LF": (CLEAN.replace("\n", "\r\r\n"), ""),
    "no final newline": (CLEAN[:-1], ""),
    "Ctrl-Z": (CLEAN + "\x1a", ""),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\n \t\n"), ""),
    "rows of delimiters": (",,\n" + CLEAN + ",,\n , ,\n", "blank rows"),
    "title": ("Our survey\n" + CLEAN, "title"),
    "padded title": ("Our survey,,\n,,\n" + CLEAN, "title"),
    "titles with commas and quotes": ('Survey, 2024\n"Made by us\n\n' + CLEAN, "title"),
    "title of the table's width": ("Survey, made by us, in May\n\n" + CLEAN, "title"),
    "comments": ("# one, two\n# three\n" + CLEAN + "# the end\n", "comment"),
    "NumPy's header": ("# " + CLEAN, ""),
    "spaces": (" " + CLEAN.replace(",", " ,\t ").replace("\n", "  \n "), ""),
    "spaces round quotes": (CLEAN.replace("Bob", ' "Bob" ').replace(",2\n", ', "2"\n'), ""),
    "all quoted": ('"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1], ""),
    "semicolons": (CLEAN.replace(",", ";"), 'delimiter ";"'),
    "tabs": (CLEAN.replace(",", "\t"), 'delimiter "\\t"'),
    "bars": (CLEAN.replace(",", "|"), 'delimiter "|"'),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "decimal comma"),
    "Excel's hint": ("sep=:\r\n" + CLEAN.replace(",", ":"), 'delimiter ":"'),
    "delimiter after all lines": (CLEAN.replace("\n", ",\n"), "end of each line"),
    "delimiter after the header": (HEADER + ",\n" + BODY, ""),
    "delimiter after the rows": (HEADER + "\n" + BODY.replace("\n", ",\n"), ""),
    "repeated header": (CLEAN.replace("Bob", f"\ufeff{HEADER}\nBob"), "repeat the header"),
    "Windows-1252": (CLEAN.encode("cp1252"), "Windows-1252"),
    "UTF-16": (CLEAN.encode("utf-16"), "utf-16"),
    "UTF-16 without a mark": (CLEAN.encode("utf-16-be"), "utf-16-be"),
    "UTF-32": (CLEAN.encode("utf-32"), "utf-32"),
    "gzip": (gzip.compress(CLEAN.encode()), ""),
}


@pytest.mark.parametrize("block", [3, 1 << 20])
@pytest.mark.parametrize("kind", SAME_AS_CLEAN)
def test_an_ordinary_file_reads_as_the_clean_one(kind, block):
    content, note = SAME_AS_CLEAN[kind]
    with blocks_of(block):
        served = serve(Csv, content)
    assert (served.columns, served.bad) == (COLUMNS, {})
    assert note in served.notes
    assert bool(note) == bool(served.notes)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace(",", "^"), {"delimiter": "^"}),
        (CLEAN.replace(",", " \t "), {"delimiter": " "}),
        (CLEAN.replace(",2.25,", '\t"2.25"\t').replace(",", " "), {"delimiter": " "}),
        (CLEAN.encode("mac_roman"), {"encoding": "mac_roman"}),
        ("a,b,c\n1,2,3\n" + CLEAN, {"skip_rows": 2}),
        ("%a,b,c\n" + CLEAN + "%d,e,f\n", {"comment": "%"}),
        (CLEAN.replace("Bob", "'Bob'"), {"quote": "'"}),
        (BODY, {"columns": list(COLUMNS)}),
        ("a,b,c\n" + BODY, {"columns": list(COLUMNS)}),
    ],
)
def test_the_layout_can_be_set(content, options):
    assert serve(Csv, content, **options).columns == COLUMNS


@pytest.mark.parametrize(
    "options", [{"delimiter": "ab"}, {"encoding": "hex"}, {"columns": ["a", "a"]}, {"decimal": ",", "thousands": ","}]
)
def test_senseless_options_are_refused(options):
    with pytest.raises(ValueError, match=r"one ASCII character|unknown encoding|listed twice|must differ"):
        Csv("data.csv", **options)


def test_files_are_recognized_by_name_and_any_named_file_is_read():
    names = ["a.csv", "a.TSV", "a.tab", "a.csv.gz", "a.txt", "a.gz", "csv"]
    assert [Csv.recognizes(Path(name)) for name in names] == [True] * 4 + [False] * 3
    assert serve(Csv, {"housing.data": " 1.5  2\n10.5  3\n"}).columns == {"c0": [1.5, 10.5], "c1": [2, 3]}


def test_quoted_cells_keep_their_commas_newlines_and_spaces():
    served = serve(Csv, 'text,n\n" a, ""b""\r\n\n c ",1\n5" nail,2\n')
    assert serve(Csv, 'n\tt\n1\t"a\n b"\n', delimiter=" ").columns["t"] == ["a\n b"]
    assert served.columns == {"text": [' a, "b"\r\n\n c ', '5" nail'], "n": [1, 2]}


@pytest.mark.parametrize(
    ("content", "names", "note"),
    [
        ("1,2\n3,4\n", ["c0", "c1"], "no header"),
        ("1.5,cat\n2.5,dog\n", ["c0", "c1"], "no header"),
        ("?,1\n2,3\n?,5\n?,6\n", ["c0", "c1"], "no header"),
        ("2020-01-01,cat\n2020-01-02,dog\n", ["c0", "c1"], "no header"),
        ("0,1,2\n3,4,5\n", ["c0", "c1", "c2"], "no header"),
        ("e,x\np,y\ne,x\np,x\n", ["c0", "c1"], "no header"),
        ("Title\n1,a\n2,b\n", ["c0", "c1"], "title"),
        ("Title,,\nBy us,,\n,,\n1,2,a\n3,4,b\n", ["c0", "c1", "c2"], "2 lines of title"),
        ("city,land\nRome,Italy\nBern,Swiss\n", ["city", "land"], ""),
        ("Title\ncity,land\nRome,Italy\nBern,Swiss\n", ["city", "land"], "title"),
        ("land,2019,2020\nItaly,5,6\nPeru,7,8\n", ["land", "2019", "2020"], ""),
        ("0,1,2\n0.5,0.25,0.5\n1.5,2.5,0.5\n", ["0", "1", "2"], ""),
        ("id,1,2\nx,0.5,0.25\ny,1.5,2.5\n", ["id", "1", "2"], ""),
        (",0,1\n0,5,6\n1,7,8\n", ["c0", "0", "1"], "made unique"),
        (",size\n0,5\n1,7\n", ["c0", "size"], "made unique"),
        ("size,\n5,\n7,\n", ["size"], "end of each line"),
        ("a,a,,a_2, a\n1,2,3,4,5\n", ["a", "a_3", "c2", "a_2", "a_4"], "made unique: a_3, c2, a_4"),
    ],
)
def test_the_header_is_detected(content, names, note):
    served = serve(Csv, content, missing="?")
    assert list(served.columns) == names
    assert note in served.notes


def test_the_header_can_be_set():
    assert serve(Csv, "1,2\n3,4\n", header=True).columns == {"1": [3], "2": [4]}
    assert serve(Csv, "a,b\nc,d\n", header=False).columns == {"c0": ["a", "c"], "c1": ["b", "d"]}


def test_files_agree_on_having_a_header():
    assert serve(Csv, {"a.csv": "1,2\n3,4\n", "b.csv": "0,1\n0.5,0.5\n"}).columns["c0"] == [1, 3, 0, 0.5]
    shards = {"a.csv": "x,y\n1,2\n", "b.csv": "3,4\n5,6\n"}
    assert "a.csv seems to have a header and b.csv to have none" in refusal(Csv, shards)
    assert serve(Csv, shards, header=False, columns=["x", "y"]).columns == {"x": [1, 3, 5], "y": [2, 4, 6]}


def test_columns_are_matched_by_name_across_files():
    shards = {"a.csv": "x,y\n1,2\n", "b.csv": "", "c.csv": "x,y\n", "d.tsv": "y\tx\n4\t3\n"}
    assert serve(Csv, shards).columns == {"x": [1, 3], "y": [2, 4]}
    assert "a.csv and e.csv have different columns" in refusal(Csv, {**shards, "e.csv": "x,z\n1,2\n"})


@pytest.mark.parametrize("block", [5, 1 << 20])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_row_of_the_wrong_width_keeps_its_place_and_tells_its_line(block, end):
    content = 'Title\nn,text\n1,"a\nb"\n\n2\n3,c\n4,d,e\n5,f\n'.replace("\n", end)
    with blocks_of(block):
        served = serve(Csv, content)
    assert served.columns["n"] == [1, None, 3, None, 5]
    assert served.bad == {1: "line 6: 1 cell where 2 are expected", 3: "line 8: 3 cells where 2 are expected"}


def test_a_bad_first_row_is_not_taken_for_a_title():
    assert serve(Csv, "1,2\n3,4,5\n6,7,8\n").bad == {0: "line 1: 2 cells where 3 are expected"}
    assert list(serve(Csv, "a,b\n1,2,3\n4,5,6\n7,8\n").bad) == [0, 1]


def test_a_value_after_the_final_delimiter_is_a_bad_sample():
    served = serve(Csv, "a,b\n" + "1,2,\n" * 20 + "1,2,3\n")
    assert served.bad == {20: "line 22: 3 cells where 2 are expected"}


def test_a_single_column():
    assert serve(Csv, "text\nhello there\ngood day\n").columns == {"text": ["hello there", "good day"]}
    assert serve(Csv, "price\n1,5\n2,25\n3\n4,5\n").columns == {"price": [1.5, 2.25, 3, 4.5]}


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,x\n\n2,"open\n3,y\n', 'line 4: the quote before "open" is not closed'),
        ('a,b\n1,"open\n2,y\n3,"z"\n', 'line 2: the quote before "open" is not closed'),
        ('a,b\n1,"one\n""two""\n2,y\n', 'line 2: the quote before "one" is not closed'),
        ('a,b\n1,"Hank" Pym\n', 'set `quote: ""`'),
        ("a,b\n1,2\n3,\0\n", "line 3: there is a NUL byte"),
        ("a,b\n1,2,3\n4,5,6\n", "line 1: there are 2 names"),
        ("about 1,2,3\n4,5,6\n", "Set `header: true` or `header: false`"),
        ("Report, 2024\nname,city,land\nBo,Rome,Italy\n", "set `skip_rows: 1`"),
        ("Prices\n1,5\n2,25\n", 'Set `delimiter: ";"`'),
        ("a,b\n1,привет\n".encode("cp1251"), "Set `encoding:`"),
        (("a,b\n" + "1,José\n" * 200).encode() + b"2,\xe9\n", "line 202: the byte 0xE9 is not UTF-8"),
        (("a,b\n" + "1,2\n" * 200).encode("utf-16")[:-1], "line 201: this is not utf-16"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(content, message, block):
    with blocks_of(block):
        found = refusal(Csv, content)
    assert found.startswith("data.csv: ")
    assert message in found


def test_the_table_is_found_beyond_long_comments_and_cells(monkeypatch):
    monkeypatch.setattr(dialect, "_HEAD_SIZES", [64, 512, 4096])
    assert serve(Csv, "%\n" * 200 + CLEAN, comment="%").columns == COLUMNS
    text = "a;b;c\n" * 200
    assert serve(Csv, f'n,text\n1,"{text}"\n2,x\n').columns == {"n": [1, 2], "text": [text, "x"]}


def test_quotes_can_be_ordinary_characters():
    assert serve(Csv, 'a\tb\n1\t"Hank" Pym\n2\t"\n', quote="").columns["b"] == ['"Hank" Pym', '"']


def test_limits(monkeypatch):
    for module in files, tokenizer:
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 100)
    for module in dialect, tokenizer:
        monkeypatch.setattr(module, "MAX_COLUMNS", 10)
    with blocks_of(16):
        assert "line 2: this line is longer" in refusal(Csv, "a,b\n1," + "x" * 200 + "\n")
        assert "line 2: a quote in this row is not closed within 100" in refusal(Csv, 'a,b\n1,"' + "x\n" * 200)
        assert "line 1: this row has more than 10 cells" in refusal(Csv, "1," * 20 + "1\n")
