"""Rows of tokens from the cache of a `Generated`, beside the same rows from a Parquet file."""

import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.processes import cap_memory
from benchmarks.race import race, race_options
from benchmarks.trainer import feedline_batches

ROWS, TOKENS, _INPUTS = 11_000, 512, 110
_GENERATED = """
import numpy as np
import feedline_server as fs


def rows(number):
    rng = np.random.default_rng(number)
    for length in rng.integers({shortest}, {tokens}, {rows}, endpoint=True):
        yield {{"tokens": rng.integers(0, 50_000, length, np.int32), "label": number}}


pipelines = {{"train": fs.Pipeline(fs.Generated(range({inputs}), rows))}}
"""
_PARQUET = """
import feedline_server as fs

pipelines = {"train": fs.Pipeline(fs.Parquet("rows.parquet"))}
"""


def write_pipelines(folder: Path, shortest: int) -> tuple[Path, Path]:
    """Writes and warms a pipeline file for each source. Their rows have from `shortest` to `TOKENS` tokens."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    generated, parquet = folder / "generated.py", folder / "from_parquet.py"
    generated.write_text(_GENERATED.format(shortest=shortest, tokens=TOKENS, rows=ROWS // _INPUTS, inputs=_INPUTS))
    parquet.write_text(_PARQUET)
    rows = runpy.run_path(str(generated))["rows"]
    schema = pa.schema({"tokens": pa.list_(pa.int32(), TOKENS if shortest == TOKENS else -1), "label": pa.int64()})
    table = pa.Table.from_pylist([row for number in range(_INPUTS) for row in rows(number)], schema)
    pq.write_table(table, folder / "rows.parquet")
    for file in (generated, parquet):
        command = [sys.executable, "-m", "feedline", "warm", str(file), "--cache-dir", str(folder / "cache")]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return generated, parquet


@click.command(help=__doc__)
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True)
@race_options
def main(batch_size: int, rounds: int, seconds: float) -> None:
    cap_memory()
    for shortest, lengths in ((TOKENS, f"{TOKENS}"), (1, f"1 to {TOKENS}")):
        with tempfile.TemporaryDirectory() as name:
            files, flags = write_pipelines(Path(name), shortest), ("--cache-dir", f"{name}/cache")
            ours, parquet = (partial(feedline_batches, file, batch_size, *flags) for file in files)
            title = f"{ROWS:,} shuffled rows of {lengths} tokens, batch {batch_size:,}"
            race(title, {"Generated": ours, "Parquet": parquet}, rounds, seconds)


if __name__ == "__main__":
    main()
