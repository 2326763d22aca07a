"""A pipeline file with a generator that logs its calls, and the commands that work on its cache."""

import json
import subprocess

from click.testing import CliRunner

from feedline._cli import main
from tests.processes import FEEDLINE

PIPELINES = """
import os, pathlib, posix, time
import numpy as np
import feedline_server as fs

HERE = pathlib.Path(__file__).parent
SCALE = 1


def frames(path, label):
    with open(HERE / "calls", "a") as calls:
        calls.write(os.path.basename(path) + "\\n")
    seed = int(pathlib.Path(path).read_text())
    for row in range(3 + seed % 4):
        time.sleep(float(posix.environ.get(b"PAUSE", 0)))  # A slow decoder. Through os.environ, PAUSE would count.
        yield (np.random.default_rng([seed, row]).random(300) * SCALE, f"{seed} {row}"), [label]


inputs = [(str(path), int(path.stem) % 3) for path in sorted(HERE.glob("data/*"))]
pipelines = {"train": fs.Pipeline(fs.Generated(inputs, frames))}
"""


class Project:
    def __init__(self, root, inputs):
        self.root, self.file, self.cache = root, root / "pipelines.py", root / "cache"
        (root / "data").mkdir(parents=True)
        self.file.write_text(PIPELINES)
        for number in range(inputs):
            self.write(number, number)
        self.samples = sum(3 + number % 4 for number in range(inputs))

    def write(self, number, seed):
        (self.root / f"data/{number:03}.txt").write_text(str(seed))

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def command(self, *words):
        return [*FEEDLINE, *map(str, words), "--cache-dir", str(self.cache)]

    def run(self, *words, **options):
        return subprocess.run(self.command(*words), capture_output=True, text=True, **options)

    def json(self, *words):
        """In this process, which saves the start of one."""
        result = CliRunner().invoke(main, [*self.command(*words)[len(FEEDLINE) :], "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def warm(self):
        return self.json("warm", self.file)["pipelines"]["train"]

    def calls(self):
        """The inputs that were begun since the last look."""
        (log := self.root / "calls").touch()
        names = log.read_text().split()
        log.write_text("")
        return sorted(names)

    def packs(self):
        return sorted(self.cache.glob("samples/*/*.pack"))

    def served(self, serve):
        client = serve(self.file, cache_dir=self.cache)
        rows = contents(client)
        client.server.stop()
        return rows


def contents(client):
    return [
        (batch.ids.tolist(), batch.features[0].tobytes(), batch.features[1].tolist(), batch.labels.tolist())
        for batch in client.stream(batch_size=7, seed=3)
    ]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
