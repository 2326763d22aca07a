import math

import pytest

from feedline_server.sources.text.csv import Csv
from tests.sources.text.serving import blocks_of, refusal, serve


def table(cells, delimiter=","):
    return f"id{delimiter}x\n" + "".join(f'{row}{delimiter}"{cell}"\n' for row, cell in enumerate(cells))


@pytest.fixture(autouse=True, params=[8, 1 << 20], ids=["row by row", "at once"])
def _blocks(request):
    with blocks_of(request.param):
        yield


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", "-2", "+5", "0", "\u22127"], "int64", [1, -2, 5, 0, -7]),
        (["1", "2", "3", "0.5"], "float32", [1, 2, 3, 0.5]),
        (["1e5", "2E+2"], "float32", [1e5, 200]),
        ([".5", "5.", "1.125"], "float32", [0.5, 5, 1.125]),
        (["inf", "-Infinity", "1"], "float32", [math.inf, -math.inf, 1]),
        (["1", "", "NA", "#N/A", "NaN", "null"], "float32", [1, None, None, None, None, None]),
        (["true", "FALSE", "True"], "bool", [True, False, True]),
        (["9007199254740993", "-9223372036854775808"], "int64", [2**53 + 1, -(2**63)]),
        (["1,234.5", "12", "1,000"], "float32", [1234.5, 12, 1000]),
        (["1,234,567", "1 234", "1'000", "1,23,456"], "int64", [1234567, 1234, 1000, 123456]),
        (["1.234,5", "1.000", "0,25"], "float32", [1234.5, 1000, 0.25]),
        (["$5", "-$1,200.50", "7"], "float32", [5, -1200.5, 7]),
    ],
)
def test_numbers(cells, dtype, values):
    served = serve(Csv, table(cells))
    assert (served.dtypes["x"], served.columns["x"]) == (dtype, values)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["1", "22", "007"], "leading zeros"),
        (["1", "9223372036854775808", "1" * 400], "beyond int64"),
        (["1.50", "1e3", "one", "two", "three"], ""),
        (["NA", "EU", "", "None"], ""),
        (["0x10", "0x1F"], ""),
        (["2020-01-01", "2020-01-02"], ""),
        (["$5", "€6"], "different units"),
        ([*"12345", *"abcdef"], ""),
        ([*"1234567", *(f"PC 1759{n}" for n in range(6))], '"PC 17590" (data.csv, line 9)'),
    ],
)
def test_text_is_kept_exactly(cells, note):
    served = serve(Csv, table(cells))
    assert served.columns["x"] == cells
    assert note in served.notes


def test_types_come_from_all_files():
    served = serve(Csv, {"a.csv": "x,y\n1,1.50\n", "b.csv": "x,y\n0.5,one\n2,two\n"})
    assert served.columns == {"x": [1, 0.5, 2], "y": ["1.50", "one", "two"]}


@pytest.mark.parametrize("cells", [["1", "2", "?", "4"], ["1", "", "?", "?", "?"], ["1.5", "2", "oops"]])
def test_a_stray_among_numbers_is_an_error_that_settings_resolve(cells):
    message = refusal(Csv, table(cells))
    assert f'data.csv: line 4: column "x" has "{cells[2]}"' in message
    assert f'`missing: ["{cells[2]}"]`' in message
    assert serve(Csv, table(cells), missing=[cells[2]]).columns["x"][:3:2] == [float(cells[0]), None]
    assert serve(Csv, table(cells), dtypes={"x": "str"}).columns["x"] == cells


@pytest.mark.parametrize(
    ("numbers", "odd"),
    [
        (7, ["?", "-", "n.a.", "tbd", "<5", "12 kg"]),
        (30, [f"<{n}" for n in range(20)]),
        (20, [f"about {n}00" for n in range(1, 7)]),
        (20, [f"{n} years" for n in range(6)]),
        (20, [f"{n}00K" for n in range(1, 7)]),
        (1, [*"?-*._", "n.a.", "--"]),
    ],
)
def test_many_odd_spellings_among_numbers_are_refused_like_a_few(numbers, odd):
    content = table([*range(numbers), *odd])
    assert f'line {numbers + 2}: column "x" has "{odd[0]}", which is not a number' in refusal(Csv, content)
    assert serve(Csv, content, missing=odd).columns["x"] == [*range(numbers), *[None] * len(odd)]


def test_missing_values_take_defaults_and_added_spellings():
    served = serve(Csv, "n,t\n1,a\nNA,\n-999,?\n", missing=[-999, "?"], defaults={"n": 0, "t": "none"})
    assert served.columns == {"n": [1, 0, 0], "t": ["a", "none", "none"]}


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        (table(["1,250", "2"]), '`decimal: "."`', {"decimal": "."}, [1250, 2]),
        (table(["1,250", "2"]), '`decimal: ","`', {"decimal": ","}, [1.25, 2]),
        (table(["1.250", "2"], ";"), 'line 2: column "x" has "1.250"', {"thousands": "."}, [1250, 2]),
        ('id,x\n0.5,"1,2"\n1.5,"3,4"\n', "with a decimal comma, but", {"decimal": "."}, ["1,2", "3,4"]),
        (table(["50%", "25 %"]), "`percent: fraction`", {"percent": "fraction"}, [0.5, 0.25]),
        (table(["50%", "25 %"]), "`percent: points`", {"percent": "points"}, [50, 25]),
        (table([2**53 + 1, 0.5]), "would be rounded", {"dtypes": {"x": "float64"}}, [2.0**53, 0.5]),
    ],
)
def test_an_ambiguous_number_is_an_error_that_a_setting_resolves(content, message, options, values):
    assert message in refusal(Csv, content)
    assert serve(Csv, content, **options).columns["x"] == values


def test_other_columns_settle_what_a_sign_means():
    assert serve(Csv, "a;x\n0,5;1.250\n").columns["x"] == [1250]
    assert serve(Csv, "a;x\n0.5;1.250\n").columns["x"] == [1.25]


def test_a_number_type_overrules_the_look_of_a_column():
    assert serve(Csv, table(["007", "08"]), dtypes={"x": "int32"}).columns["x"] == [7, 8]
    assert serve(Csv, table([2**64 - 1]), dtypes={"x": "uint64"}).columns["x"] == [2**64 - 1]
    assert 'line 2: column "x" has "a"' in refusal(Csv, table("abc"), dtypes={"x": "float32"})


def test_a_long_integer_beside_a_missing_value_is_never_rounded():
    assert serve(Csv, table([2**53 + 1, ""]), defaults={"x": -1}).columns["x"] == [2**53 + 1, -1]
    assert "x" in refusal(Csv, table([2**53 + 1, ""]))


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("x", [f"C53637{n}" for n in range(6)]),
        ("InvoiceNo", ["C536379"]),
        ("stock_code", ["POST", "85123A", "BANK CHARGES"]),
        ("ZIP", ["94103-1234"]),
    ],
)
def test_identifiers_that_are_mostly_digits_are_text(name, codes):
    cells = [*map(str, range(536365, 536400)), *codes]
    assert serve(Csv, "\n".join([name, *cells])).columns == {name: cells}


def test_a_stray_word_among_identifiers_is_refused():
    assert "`missing: " in refusal(Csv, "id,n\n1,1\n2,1\nunknown,1\n")
