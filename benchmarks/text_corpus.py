"""Real text for the benchmarks, without a download: the prose and the code of the installed Python packages.

No paragraph comes twice, since Feedline tokenizes each different word once, and repeated text would flatter it.
"""

import json
import random
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import click

_FILES = 4
_PARAGRAPH_CHARACTERS = 20_000  # Longer ones are tables of data.


def gpt2(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder))


def make_corpus(folder: Path, megabytes: int) -> list[Path]:
    """Writes JSON Lines files with the field `text`. The documents' lengths are log-normal, with a mean near 2.5 KB."""
    folder.mkdir(parents=True)
    paths, paragraphs, draws = [folder / f"part-{n}.jsonl" for n in range(_FILES)], _paragraphs(), random.Random(0)
    for path in paths:
        with path.open("w", encoding="utf-8") as file:
            left = megabytes * 1_000_000 // _FILES
            while left > 0:
                text, wanted = "", draws.lognormvariate(7.2, 1.0)
                while len(text) < wanted:
                    if (paragraph := next(paragraphs, None)) is None:
                        raise click.ClickException(f"the installed packages hold less than {megabytes} MB of text")
                    text += f"{paragraph}\n\n"
                file.write(json.dumps({"text": text.rstrip()}, ensure_ascii=False) + "\n")
                left -= len(text.encode())
    return paths


def _paragraphs() -> Iterator[str]:
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")} | {Path(click.__file__).parents[1]}
    files = sorted({file for root in roots for file in root.rglob("*.py") if "_pb2" not in file.name})
    random.Random(0).shuffle(files)
    seen = {""}
    for file in files:
        lines = (line.strip() for line in file.read_text("utf-8", "ignore").replace("\0", "").splitlines())
        for paragraph in map(str.strip, "\n".join(lines).split("\n\n")):
            if paragraph not in seen and len(paragraph) < _PARAGRAPH_CHARACTERS:
                seen.add(paragraph)
                yield paragraph
