"""Text for language models: preparing and serving packed rows beside other loaders, and millions of documents."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks import text_preparing, text_scale, text_serving
from benchmarks.processes import cap_memory
from benchmarks.race import race_options
from benchmarks.text_corpus import gpt2, make_corpus

_PARTS = {"preparing": text_preparing, "serving": text_serving, "scale": text_scale}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True, default=["preparing", "serving"])
@click.option("--megabytes", type=click.IntRange(1), default=32, help="The text to prepare and to serve.")
@click.option("--ids-only", is_flag=True, help="Serve input_ids without position_ids and labels.")
@click.option("--documents", type=click.IntRange(1000), multiple=True, default=[10**6, 10**7], help="For scale.")
@click.option("--peers", type=click.Path(file_okay=False, path_type=Path), default=".venv-peers")
@partial(race_options, rounds=3, seconds=3)
def main(
    only: tuple[str, ...],
    megabytes: int,
    ids_only: bool,
    documents: tuple[int, ...],
    peers: Path,
    rounds: int,
    seconds: float,
) -> None:
    cap_memory()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = gpt2(Path(scratch))
        corpus = make_corpus(Path(scratch, "corpus"), megabytes) if set(only) != {"scale"} else []
        for name in only:
            print(f"\n## {name}\n\n{_PARTS[name].__doc__}", flush=True)
            began = time.perf_counter()
            (folder := Path(scratch, name)).mkdir()
            if name == "preparing":
                text_preparing.prepare(folder, corpus, tokenizer, peers / "bin/python")
            elif name == "serving":
                text_serving.serve(folder, corpus, tokenizer, peers / "bin/python", rounds, seconds, ids_only=ids_only)
            else:
                text_scale.grow(folder, tokenizer, documents)
            print(f"\nThat took {time.perf_counter() - began:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
