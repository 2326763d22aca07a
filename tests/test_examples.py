import re
import runpy

import pytest

from tests.requirements import ROOT


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("lockstep_csv", r"(Epoch \d began at features-\d\.csv:\d+; 300 of 300 rows met their label\n){3}"),
        ("predict_records", r"Accuracy over 1000 records: 0\.900\n"),
        ("regression_rows", r"(Batch (200|1): loss \d{4} -> (0\.\d+|\S+e-\d+); same bits as from memory: True\n){2}"),
        pytest.param(
            "speech_transcripts",
            r"128 of 128 recordings met their transcript, with 1?\d% padding\n",
            marks=pytest.mark.heavy,
        ),
        ("image_captions", r"32 of 32 test images found their caption\n"),
        ("pick_and_crop", r"20 steps of uint8\[8, 95, 190, 3\]\n"),
    ],
)
def test_an_example_runs_and_gets_its_result(name, output, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert re.fullmatch(output, capsys.readouterr().out)
