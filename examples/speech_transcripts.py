"""A folder of recordings joined with a table of transcripts, in batches of like lengths, as a CTC loss takes them."""

import csv
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np

import feedline
import feedline_server as fs

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
WORDS = ["the", "server", "reads", "a", "sound", "only", "when", "somebody", "asks", "for", "it"]
RATE, LETTERS_A_SECOND = 16_000, 20


def write_data(folder: Path) -> None:
    """Each letter is spoken as a tone of its own, so a recording that met the wrong transcript would show."""
    rng = np.random.default_rng(0)
    rows = [(f"{number:03}.wav", " ".join(rng.choice(WORDS, rng.integers(1, 9)))) for number in range(128)]
    (folder / "clips").mkdir()
    for name, text in rows:
        rate = int(rng.choice([16_000, 44_100]))
        pitches = np.repeat([200 + 100 * ALPHABET.index(letter) for letter in text], rate // LETTERS_A_SECOND)
        with wave.open(str(folder / "clips" / name), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((8000 * np.sin(2 * np.pi * pitches.cumsum() / rate)).astype("<i2").tobytes())
    with (folder / "transcripts.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("path", "sentence"), *reversed(rows)])


def recognize(waveform: Any) -> str:
    """This stands for your model."""
    pitches = np.abs(np.fft.rfft(waveform.reshape(-1, RATE // LETTERS_A_SECOND))).argmax(axis=1) * LETTERS_A_SECOND
    return "".join(ALPHABET[round((pitch - 200) / 100)] for pitch in pitches)


def main(folder: Path) -> None:
    write_data(folder)
    source = fs.Join(
        [fs.AudioFolder(folder / "clips", sample_rate=RATE), fs.Csv(folder / "transcripts.csv")], key="path"
    )
    pipeline = fs.Pipeline(source, features=["audio", "sentence"], shuffle={"group_by": "length", "group_size": 16})

    with fs.serve({"train": pipeline}, cache_dir=folder / "cache") as server, feedline.connect(server.target) as client:
        right = values = places = 0
        for batch in client.stream(batch_size=16):
            waveforms, lengths = batch.features["audio"], batch.lengths["audio"]  # Rows are padded with zeros.
            heard = [recognize(waveform[:length]) for waveform, length in zip(waveforms, lengths, strict=True)]
            right += (batch.features["sentence"] == heard).sum()
            values, places = values + lengths.sum(), places + waveforms.size
        print(f"{right} of 128 recordings met their transcript, with {1 - values / places:.0%} padding")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
