"""Which numbers in text are served as float32, and which keep their digits."""

import numpy as np
import pytest

from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from tests.sources.text.serving import blocks_of, serve

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=300)
FORMATS = {
    "csv": lambda cells: serve(Csv, "n,x\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))),
    "jsonl": lambda cells: serve(Jsonl, "".join(f'{{"x": {cell}}}\n' for cell in cells)),
}
PRECISE = {
    "seconds": ["1700000000.25", "1700000010.5", "1700000020.75"],
    "seconds with 17 digits": [*map(str, 1.7e9 + 1e8 * RANDOM.random(20))],
    "Julian days": [*map(str, 2460310 + 30 * RANDOM.random(20))],
    "one large sum": [*["19.99", "5"] * 100, "1234567.89"],
    "sums with noise": [str(1234567.8 + 0.1 + 0.03), "0.30000000000000004"],
    "sums with 17 digits": [f"{1234567.89:.17g}", f"{19.99:.17g}"],
    "coordinates": ["37.7749295", "-122.4194155"],
    "neighbours that would be equal": ["37.774929", "37.774930"],
    "coordinates with 17 digits": ["0", *map(str, 37.7 + RANDOM.random(20) / 10)],
    "too small": ["0.5", "3e-60"],
}
ORDINARY = {
    "short": ["5.1", "0.000123", "12345.6", "7"],
    "in full": [*map(str, 50 + 10 * NORMAL)],
    "17 digits": [f"{value:.17g}" for value in NORMAL.round(2)],
    "NumPy's 19 digits": [f"{value:.18e}" for value in 1e5 * NORMAL],
    "R's 15 digits": [f"{value:.15g}" for value in NORMAL],
    "pandas's 10 places": [f"{value:.10f}" for value in NORMAL],
    "Excel's 9 places": [f"{value:.9f}" for value in NORMAL],
    "NumPy's 8 places": [f"{value:.8f}" for value in NORMAL],
    "float32, shortest": [*map(str, NORMAL.astype(np.float32))],
    "float32, 9 digits": [f"{value:.9g}" for value in NORMAL.astype(np.float32)],
    "float32 by way of float64": [*map(str, (300 + NORMAL / 100).astype(np.float32).tolist())],
    "with a mean put in": ["22", "38.5", "29.69911764705882", "29.69911764705882"],
}


@pytest.mark.parametrize("block", [512, 1 << 20])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", [*PRECISE, *ORDINARY])
def test_only_digits_that_mean_something_make_a_column_float64(kind, format, block):
    cells, dtype = (PRECISE[kind], "float64") if kind in PRECISE else (ORDINARY[kind], "float32")
    with blocks_of(block):
        served = FORMATS[format](cells)
    assert served.dtypes["x"] == dtype
    assert served.columns["x"] == np.array([*map(float, cells)], dtype).tolist()


def test_digits_are_kept_in_any_notation_in_lists_and_in_defaults():
    assert serve(Csv, 'n;x\n1;"1.234.567,89 €"\n2;0,5 €\n').columns["x"] == [1234567.89, 0.5]
    assert serve(Jsonl, '{"at": {"xy": [37.7749295, 2]}}\n').columns["at.xy"] == [[37.7749295, 2]]
    assert serve(Csv, "n,x\n1,\n2,0.5\n", defaults={"x": 37.7749295}).columns["x"] == [37.7749295, 0.5]


def test_float32_can_be_asked_for():
    assert serve(Csv, "x\n37.7749295\n", dtypes={"x": "float32"}).columns["x"] == [np.float32(37.7749295)]


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [
        ("lat", 30 * NORMAL, "float64"),
        ("pickupLongitude", 50 * NORMAL, "float64"),
        ("lon", NORMAL.round(8), "float64"),
        ("amount", NORMAL.round(8), "float64"),
        ("latitude", (30 * NORMAL).round(2), "float32"),
        ("latency", 30 * NORMAL, "float32"),
    ],
)
def test_a_name_tells_coordinates_and_money_from_measurements(name, values, dtype):
    served = serve(Csv, "\n".join([name, *map(str, values)]))
    assert (served.dtypes[name], served.columns[name]) == (dtype, values.astype(dtype).tolist())
