"""Tokenizes and packs JSON Lines with Hugging Face's `datasets`. It prints the rows and the seconds, without imports.

`usual` is the recipe of transformers' run_clm.py. `tuned` calls the quickest function of `tokenizers`, packs with NumPy
in the same `map`, and stores two bytes a token. Both drop the last tokens of every thousand documents.
"""

import json
import sys
import time
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

EOS = "<|endoftext|>"
_TOKENIZERS: dict[str, Tokenizer] = {}


def usual(texts: Any, file: str, length: int, cores: int) -> Any:
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file)

    def tokenize(batch: Any) -> Any:
        return tokenizer(
            [text + EOS for text in batch["text"]], return_attention_mask=False, return_token_type_ids=False
        )

    def group(batch: Any) -> Any:
        ids = list(chain(*batch["input_ids"]))
        return {"input_ids": [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]}

    tokens = texts.map(tokenize, batched=True, num_proc=cores, remove_columns=["text"])
    return tokens.map(group, batched=True, num_proc=cores)


def _loaded(file: str) -> Tokenizer:
    """Each worker loads the tokenizer itself, so that `map` need not pickle and hash it."""
    if file not in _TOKENIZERS:
        _TOKENIZERS[file] = Tokenizer.from_file(file)
    return _TOKENIZERS[file]


def tuned(texts: Any, file: str, length: int, cores: int) -> Any:
    def pack(batch: Any) -> Any:
        encodings = _loaded(file).encode_batch_fast([text + EOS for text in batch["text"].to_pylist()])
        ids = np.concatenate([np.array(encoding.ids, np.uint16) for encoding in encodings])
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids[: len(ids) // length * length], length)})

    return texts.with_format("arrow").map(pack, batched=True, num_proc=cores, remove_columns=["text"])


def _main(recipe: str, cache: str, tokenizer: str, length: str, cores: str, *files: str) -> None:
    datasets.disable_progress_bars()
    began = time.perf_counter()
    texts = datasets.Dataset.from_json([*files], cache_dir=cache)
    rows = {"usual": usual, "tuned": tuned}[recipe](texts, tokenizer, int(length), int(cores))
    print(json.dumps({"rows": len(rows), "seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
