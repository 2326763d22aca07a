"""A small tokenizer that is made on the spot, and the tokens that a server gives for documents."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

EOS, START, END = SPECIAL = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PROSE = [
    "The quick brown fox jumps over the lazy dog, and it's the 3rd time in 2024 that she has done so.\n\n",
    "A user asks the assistant a question.  The assistant's answer is   short:\tyes! Ça va très bien. 日本語 です。",
]


def write_tokenizer(folder, tokenizer, **settings):
    """Saves a tokenizer as `transformers` does, and returns the path of its main file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    return folder / "tokenizer.json"


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=[*SPECIAL], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(PROSE, trainer)
    return tokenizer.to_str()


def small_tokenizer():
    """A byte-level BPE like GPT-2's. Its tokens 0, 1 and 2 are `SPECIAL`."""
    return Tokenizer.from_str(_trained())


def tokenizer_file(folder, template=CHATML):
    return write_tokenizer(folder, small_tokenizer(), eos_token=EOS, chat_template=template)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def documents(client, name="train", batch_size=7):
    """Returns each good sample's tokens and labels, without padding."""
    found = []
    for batch in client.stream(name, batch_size=batch_size, shuffle=False):
        rows = zip(batch.features["input_ids"], batch.labels, batch.lengths["input_ids"], strict=True)
        found += [(ids[:length].tolist(), labels[:length].tolist()) for ids, labels, length in rows]
    return found
