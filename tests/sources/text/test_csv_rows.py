"""Every real row of a CSV file is served and no other, or the file is refused."""

import csv
import io
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.sources.text.csv import Csv
from tests.sources.reading import read_all
from tests.sources.text.serving import SEEDED, blocks_of, refusal, serve

QUESTIONS = "What is the capital of France?,Paris\nWho wrote Emma?,Jane Austen\nWhere do bees live?,In hives\n"
CITIES = "Rome,Italy\nBern,Switzerland\nLima,Peru\n"
REVIEWS = '"A fine, warm film",good\nI left after an hour.,bad\nNobody should see it,bad\nIt made my day!,good\n'
SALES = "item,count,price\npens,3,1.5\nink,4,2.25\npads,10,4\n"
SOLD = {"item": ["pens", "ink", "pads"], "count": [3, 4, 10], "price": [1.5, 2.25, 4]}


def rows_of(served):
    assert not served.bad
    return [list(map(str, row)) for row in zip(*served.columns.values(), strict=True)]


def parsed(content, **dialect):
    return list(csv.reader(io.StringIO(content, newline=""), **dialect))


@pytest.mark.parametrize(
    "content",
    [
        QUESTIONS,
        REVIEWS,
        "Great,good\n" + REVIEWS,
        "a.jpg,cat\nb.jpg,dog\nc.jpg,fox\n",
        "Go.,Va !\nHi.,Salut !\nRun!,Cours !\n",
        "The sun rose over the hill.\nIt rained all day long.\nWe went home at once.\n",
        "ham,See you at the station,en\nspam,Win a prize now!,fr\nham,On my way,de\n",
    ],
)
def test_text_without_a_header_keeps_its_first_row(content):
    assert rows_of(serve(Csv, content)) == parsed(content)


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("question,answer", QUESTIONS),
        ("Question,Answer", QUESTIONS),
        ("v1,v2", REVIEWS),
        ("q,a", QUESTIONS),
        ("frage,antwort", QUESTIONS),
        ("City,Country", CITIES),
        ("stadt,staat", CITIES),
        ("review_text,verdict", REVIEWS),
        ("kritik,urteil", REVIEWS * 2),
        ("filename,label", "a.jpg,cat\nb.jpg,dog\n"),
        ("label", "cat\ndog\n"),
        ("word,tag", "a,det\nword,noun\nis,verb\n"),
        ("0,1", QUESTIONS),
        ("0,1,2,3,4", "7,0,0,255,3\n2,0,9,9,1\n"),
        ("0,1", "0.5,2.25\n-1.5,0.75\n" * 4),
        ("land,2019,2020", "Italy,2050,60\nPeru,700,8\n"),
    ],
)
def test_names_that_are_unlike_the_cells_below_are_a_header(header, body):
    served = serve(Csv, f"{header}\n{body}")
    assert (list(served.columns), rows_of(served)) == (header.split(","), parsed(body))


@pytest.mark.parametrize(
    "content",
    [
        CITIES,
        "cat\ndog\nfox\n",
        "first text,a\nsecond text,b\nthird text,c\n",
        "great product,good\nbroke after a day of use,bad\nwould not buy this again,bad\n",
        "hello,bonjour\nhow are you,comment allez-vous\nthanks,merci\n",
        "Who are you?,Where do you live?\nAnn,Rome\nBob,Bern\n",
        "What is the capital of Peru?,Lima\nWhat is 2+2?,4\nWhat is 3+3?,6\nWho wrote Emma?,Austen\n",
        "0,1\n0.1,0.995\n0.2,0.98\n",
        "0,1,cat\n0.5,0.25,dog\n1.5,2.5,cat\n",
        "Hello,Bonjour\n" + QUESTIONS * 2,
        "0\n15\n7\n22\n",
        "0,1,2\n15,3,8\n7,22,9\n",
    ],
)
def test_a_first_row_that_may_be_either_is_refused_until_header_is_set(content):
    assert "data.csv: line 1: " in (message := refusal(Csv, content))
    assert "`header: false`" in message
    assert len(rows_of(serve(Csv, content, header=False, dtypes={"*": "str"}))) == len(parsed(content))


def test_a_line_above_text_that_may_be_a_title_is_refused():
    assert "`skip_rows: 1`" in refusal(Csv, "Asked,Given\nquestion,answer\n" + QUESTIONS)
    assert "`skip_rows: 1`" in refusal(Csv, "It rained.\n" + "Yes, it did.\nNo, it did not.\n" * 2)


def test_subtotals_are_refused():
    assert "line 7: " in refusal(Csv, "sex,n\nMen,1\nWomen,2\nTotal,3\nMen,5\nWomen,6\nTotal,11\n")


def test_listed_columns_replace_a_header_of_text_and_take_no_row():
    assert rows_of(serve(Csv, "question,answer\n" + QUESTIONS, columns=["x", "y"])) == parsed(QUESTIONS)
    assert rows_of(serve(Csv, CITIES, columns=["x", "y"])) == parsed(CITIES)


def test_no_later_file_loses_its_first_row():
    assert rows_of(serve(Csv, {"a.csv": QUESTIONS, "b.csv": CITIES})) == parsed(QUESTIONS + CITIES)
    assert "b.csv" in refusal(Csv, {"a.csv": "question,answer\n" + QUESTIONS, "b.csv": CITIES})
    assert "b.csv" in refusal(Csv, {"a.csv": "x,y\n" + QUESTIONS, "b.csv": CITIES}, columns=["x", "y"])


@pytest.mark.parametrize("block", [2, 1 << 20])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_blank_line_within_one_column_needs_a_setting(block, end):
    with blocks_of(block):
        assert serve(Csv, 'y\n1\n""\n2\n\n'.replace("\n", end)).columns == {"y": [1, None, 2]}
        gap = "y\n1\n\n2\n".replace("\n", end)
        assert "Set `keep_blank_rows: true`" in refusal(Csv, gap)
        assert serve(Csv, gap, keep_blank_rows=False).columns == {"y": [1, 2]}
        assert serve(Csv, "y\n1\n\n2\n", keep_blank_rows=True).columns == {"y": [1, None, 2]}


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize(
    "below",
    [
        "Total,17,7.75\n",
        "TOTAL:,17,\n",
        ",,\nGrand Total,17,7.8\n\n",
        "\nSource: our books,,\n",
        "Summe,17,2.58\n",
        "Total,17,7.75\nAverage,5.67,2.58\nSource: our books\n",
    ],
)
def test_totals_are_left_out(below, block):
    with blocks_of(block):
        served = serve(Csv, SALES + below)
    assert (served.columns, served.bad) == (SOLD, {})
    assert "totals" in served.notes


@pytest.mark.parametrize("block", [4, 1 << 20])
def test_totals_in_the_first_row_are_left_out_or_refused(block):
    def with_first(row):
        return SALES.replace("pens", f"{row}\npens")

    with blocks_of(block):
        assert serve(Csv, with_first("Total,17,7.75")).columns == SOLD
        assert list(serve(Csv, with_first("Total,17,7.75") + "damaged\n").bad) == [3]
        assert "data.csv: line 2: " in refusal(Csv, with_first("Total,99,1"))
        assert serve(Csv, with_first("Total,99,1"), totals=False).columns["count"] == [99, 3, 4, 10]


def test_unnamed_totals_of_a_long_file_are_refused_whatever_the_signs():
    numbers = random.Random(0).choices(range(-99, 100), k=12_000)
    assert "line 12002: " in refusal(Csv, "\n".join(["x", *map(str, numbers), str(sum(numbers))]))


def test_totals_are_left_out_of_each_file_in_any_notation():
    counts = random.Random(0).choices(range(1000), k=200)
    rows = "".join(f"{row};{count},5\n" for row, count in enumerate(counts))
    content = f"id;sum\n{rows}Total;{sum(counts) + 100:_},00\n".replace("_", ".")
    with blocks_of(256):
        served = serve(Csv, {"a.csv": content, "b.csv": content})
    assert served.columns == {"id": [*range(200)] * 2, "sum": [count + 0.5 for count in counts] * 2}


@pytest.mark.parametrize(
    "last", ["Total,99,1.5", ",17,7.75", ",17,", ",17,2.58", "World,17,7.75", "All items,17,2", "Total: 3 rows,,"]
)
def test_a_last_row_that_may_be_totals_is_refused_until_totals_is_set(last):
    assert "data.csv: line 5: " in (message := refusal(Csv, SALES + last))
    assert "`totals: true`" in message
    assert serve(Csv, SALES + last, totals=True).columns == SOLD
    assert len(serve(Csv, SALES + last, totals=False).columns["item"]) == 4


@pytest.mark.parametrize(
    "content",
    [
        "eclipse,minutes\ntotal,4\n" + "partial,9\n" * 40 + "total,2\n",
        "stars,verdict\n5,good\n1,bad\n3,average\n",
        "word,text\nsum,What adding gives\ntotal,The whole\n",
        "film,year\nUp,2009\nJaws,1975\nTotal Recall,1990\n",
        "id,label\n0,0\n1,1\n2,0\n3,1\n",
        "id,text\n1,a\n2,b\n3,\n",
        "x,n,text\n10,2,a\n20,1,b\n30,3,\n",
        "id,text\n1,Fine\n2,Dull\n3,All good\n",
        "x,y\n1,2\n2,4\n3,6\n",
        "y\n1\n0\n1\n0\n1\n3\n",
    ],
)
def test_a_last_row_of_data_is_served(content):
    assert rows_of(serve(Csv, content)) == parsed(content)[1:]


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize(
    "sentences",
    [
        ['"We left early', "It rained", 'and came home"', "Fine"],
        ['"We left early', 'and came home"', "It rained", "Fine"],
        ['"Stop," she said', "It rained", '"Never"', "Fine"],
        ["Fine", "It rained", "Good", '"We left'],
        ['"Never"', 'He said "no"', "It rained", "Fine"],
        ["Fine"] * 300 + ['"We left early', "It rained", 'and came home"', "Fine"],
    ],
)
def test_quotes_are_text_between_tabs_where_each_line_is_a_row(sentences, block):
    votes = ([2, 3, 1, 4] * 100)[: len(sentences)]
    lines = (f"{row}.mp3\t{pair[0]}\t{pair[1]}\n" for row, pair in enumerate(zip(sentences, votes, strict=True)))
    with blocks_of(block * len(sentences) // 4):
        served = serve(Csv, "path\tsentence\tvotes\n" + "".join(lines))
    assert (served.columns["sentence"], served.columns["votes"], served.bad) == (sentences, votes, {})


@pytest.mark.parametrize(
    "content",
    [
        'path,sentence,votes\na,"We left,2\nb,It rained,3\nc,and came home",1\nd,Fine,4\n',
        'path\tsentence\tvotes\na\t"We left\t2\nc\tand came home"\t1\nd\t"A ""fine"" day"\t4\n',
        'source\ttarget\nOne\t"Eins\nTwo\tZwei"\nThree\tDrei\n',
    ],
)
def test_quotes_that_may_join_rows_are_refused_until_quote_is_set(content):
    assert "data.csv: line 2: a quote here" in refusal(Csv, content)
    delimiter = "\t" if "\t" in content else ","
    for quote, quoting in ("", csv.QUOTE_NONE), ('"', csv.QUOTE_MINIMAL):
        assert rows_of(serve(Csv, content, quote=quote)) == parsed(content, delimiter=delimiter, quoting=quoting)[1:]


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize("delimiter", ",\t")
def test_quotes_that_spark_escapes_with_a_backslash_are_read(delimiter, block):
    cells = [r'"He said \"no\", twice"', r"C:\dir", r'"5\""', '"one\n\\"two\\"\nthree"', r'"a, b\\"', '""']
    content = "".join(f"{row}{delimiter}{cell}\n" for row, cell in [("id", "text"), *enumerate(cells)])
    with blocks_of(block):
        served = serve(Csv, content)
    assert served.columns["text"] == ['He said "no", twice', r"C:\dir", '5"', 'one\n"two"\nthree', "a, b\\", ""]


def test_a_backslash_is_text_where_quotes_are_doubled():
    table = pd.DataFrame({"id": [1, 2, 3], "text": ["a, C:\\", r'{"k": "\"v\""}', r'a\\"']})
    assert serve(Csv, table.to_csv(index=False)).columns == table.to_dict("list")


def test_only_corrected_rows_change_what_states_and_caches_depend_on(tmp_path):
    def identity(content, **options):
        (path := tmp_path / "data.csv").write_text(content)
        reader, _ = read_all(Csv(path, **options), tmp_path)
        return reader.options, sorted(reader.fingerprint)

    usual = identity(SALES)
    assert identity(SALES, quote='"', keep_blank_rows=False) == usual
    for content in QUESTIONS, SALES + "Total,17,7.75\n", 'text\tn\n"a"\t1\nb "c"\t2\n':
        assert all(ours != theirs for ours, theirs in zip(identity(content), usual, strict=True))


@SEEDED
@given(
    st.lists(st.text('ab\t,"\n', min_size=1, max_size=8).map("a{}b".format), min_size=1, max_size=6),
    st.sampled_from("\t,"),
    st.permutations(["id", "text", "votes"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]),
)
def test_what_pandas_quotes_is_read_as_quoted(texts, delimiter, order, quoting):
    table = pd.DataFrame({"id": range(len(texts)), "text": texts, "votes": 7})[order]
    assert serve(Csv, table.to_csv(sep=delimiter, index=False, quoting=quoting)).columns == table.to_dict("list")
