"""Real servers and ranks under seeded faults. Every byte is compared with an undisturbed run.

It passes if every batch is equal, every reload succeeds, each server that returns is used again, and no rank waits
longer than --slack allows.
"""

import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import click
import numpy as np
import psutil
import yaml
from PIL import Image

from benchmarks.chaos_rank import digests
from benchmarks.processes import SERVING, awaited, cap_memory, family, feedline_server, running, serve_command
from benchmarks.relay import Relay

_RANKS = 3
_SAMPLES = 1001
_BATCHES_BETWEEN = 66  # After each fault every rank has to get so many, which is more than it had read ahead.
_HANG_SECONDS = 120.0
_LONGEST_WAITS = {"kill": 2.0, "freeze": 10.0}
_BATCHES, _RELOADS = "feedline_batches_total", 'feedline_reloads_total{pipeline="train",result="succeeded"}'


class Member:
    """A server behind a relay, whose address stays when the server is started again."""

    def __init__(self, file: Path, processes: int, stack: ExitStack) -> None:
        self._file, self._processes, self._starts = file, processes, 0
        self._running = stack.enter_context(ExitStack())
        self.relay = stack.enter_context(closing(Relay()))

    def start(self) -> None:
        """Each time with other settings, none of which may change a byte."""
        self._starts += 1
        flags = ["--threads", str(self._starts % 2 + self._processes), "--processes", str(self._processes)]
        flags += ["--shared-cache", str(self._starts % 3 * 16)]
        flags += ["--cache-dir", str(self._file.with_name("cache")), *["--no-jpeg-index"] * (self._starts % 4 == 0)]
        self._running.close()
        self.process = self._running.enter_context(running(serve_command(self._file, *flags)))

    def await_ready(self) -> None:
        (deadline := threading.Timer(_HANG_SECONDS, self.process.kill)).start()
        try:
            target, self._metrics = awaited(self.process, SERVING), awaited(self.process, r"Metrics at (\S+)")
        finally:
            deadline.cancel()
        self.relay.target = target

    def count(self, series: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._metrics, timeout=_HANG_SECONDS) as response:
            text = response.read().decode()
        return sum(map(float, re.findall(rf"^{re.escape(series)}\S* (\S+)$", text, re.MULTILINE)))

    def await_count(self, series: str, above: float, otherwise: str) -> None:
        deadline = time.monotonic() + _HANG_SECONDS
        while self.count(series) <= above:
            if time.monotonic() > deadline:
                raise click.ClickException(f"{otherwise} within {_HANG_SECONDS:g} s")
            time.sleep(0.2)

    def signal_all(self, number: signal.Signals) -> None:
        for process in family(psutil.Process(self.process.pid)):
            process.send_signal(number)

    def stop(self, number: signal.Signals) -> None:
        self.process.send_signal(number)
        status = self.process.wait(_HANG_SECONDS)
        self.relay.target = None
        if number == signal.SIGTERM and status:
            raise click.ClickException(f"a server ended with status {status} on SIGTERM")


class Rank:
    """Follows what a trainer's process prints."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.digests: list[str] = []
        self.waits: list[float] = []
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        for line in self.process.stdout or ():
            if line.endswith("\n"):
                digest, waited = line.split()
                self.waits.append(float(waited))
                self.digests.append(digest)


class Chaos:
    def __init__(self, members: list[Member], ranks: list[Rank], seed: int, dawdle: Path) -> None:
        self._dawdle = dawdle
        self._members, self._ranks, self._random = members, ranks, random.Random(seed)
        self.delays: dict[str, list[float]] = defaultdict(list)
        """For each fault of a kind, the longest that any rank then waited for a batch."""

    def run(self, count: int) -> None:
        kinds = {self.kill: 8, self.freeze: 8, self.cut: 16, self.reload: 6, self.upgrade: 1, self.restart_all: 1}
        faults: list[Callable[[Member], None]] = [*kinds][:count]
        faults += self._random.choices([*kinds], [*kinds.values()], k=count - len(faults))
        began = time.monotonic()
        self._await_batches()
        for number, fault in enumerate(faults, 1):
            before = [len(rank.waits) for rank in self._ranks]
            time.sleep(self._random.uniform(0, 0.1))
            fault(self._random.choice(self._members))
            self._await_batches(_BATCHES_BETWEEN if fault in (self.cut, self.reload, self.restart_all) else 1)
            delay = max(max(rank.waits[start:]) for rank, start in zip(self._ranks, before, strict=True))
            self.delays[fault.__name__].append(delay)
            when = f"{(time.monotonic() - began) / 60:.1f} min, fault {number} of {count}"
            print(f"{when}: {fault.__name__}, the longest wait was {delay:.2f} s", file=sys.stderr)
        for member in self._members:  # Not after each freeze, since a slow server is passed over for ten seconds.
            member.await_count(_BATCHES, member.count(_BATCHES), "a server was not used again after the last fault")

    def kill(self, member: Member) -> None:
        """`kill -9` of one server, and a restart"""
        self._restart([member], signal.SIGKILL)

    def freeze(self, member: Member) -> None:
        """SIGSTOP of one server, until the ranks have gone on without it"""
        member.signal_all(signal.SIGSTOP)
        self._await_batches()
        member.signal_all(signal.SIGCONT)

    def cut(self, member: Member) -> None:
        """All connections to one server cut"""
        member.relay.cut()

    def reload(self, member: Member) -> None:
        """SIGHUP of one server"""
        before = member.count(_RELOADS)
        member.process.send_signal(signal.SIGHUP)
        member.await_count(_RELOADS, before, "a server did not reload")

    def upgrade(self, _: Member) -> None:
        """A rolling upgrade: SIGTERM and a restart of each server in turn"""
        for member in self._members:
            self._restart([member], signal.SIGTERM)

    def restart_all(self, _: Member) -> None:
        """`kill -9` of all servers, and a restart"""
        self._restart(self._members, signal.SIGKILL)

    def _restart(self, members: list[Member], number: signal.Signals) -> None:
        for member in members:
            member.await_count(_BATCHES, 0, "a server was not used after its last start")
        for member in members:
            member.stop(number)
        if len(members) == 1:
            self._await_batches()
        self._dawdle.touch()  # Or the ranks would leave a small machine little time for the start.
        for member in members:
            member.start()
        for member in members:
            member.await_ready()
        self._dawdle.unlink()

    def _await_batches(self, count: int = _BATCHES_BETWEEN) -> None:
        deadline = time.monotonic() + _HANG_SECONDS
        for index, (rank, had) in enumerate([(rank, len(rank.digests)) for rank in self._ranks]):
            while len(rank.digests) < had + count:
                if rank.process.poll() is not None or time.monotonic() > deadline:
                    raise click.ClickException(f"rank {index} {'hangs' if rank.process.poll() is None else 'failed'}")
                time.sleep(0.02)


def _write_data(folder: Path) -> Path:
    """With a bad sample, and a count that leaves a remainder."""
    rng = np.random.default_rng(0)
    for number in range(_SAMPLES):
        (path := folder / "photos" / str(number % 7) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((160, 120)).save(path)
    path.write_bytes(path.read_bytes()[:-99])
    steps = [{"random_resized_crop": {"size": 224}}, "random_flip"]
    pipeline = {"source": {"type": "image_folder", "path": "photos"}, "steps": steps}
    (file := folder / "pipelines.yaml").write_text(yaml.dump({"pipelines": {"train": pipeline}}))
    return file


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--faults", type=click.IntRange(1), default=200, help="The first six are one of each kind.")
@click.option("--servers", type=click.IntRange(2), default=3, help="The first has two processes.")
@click.option("--seed", default=0)
@click.option("--slack", default=1.0, help="Multiplies the waits allowed: 2 s after a kill, 10 s after a freeze.")
def main(faults: int, servers: int, seed: int, slack: float) -> None:
    cap_memory()
    with tempfile.TemporaryDirectory() as scratch:
        file = _write_data(Path(scratch))
        with ExitStack() as stack:
            members = [Member(file, 1 if number else 2, stack) for number in range(servers)]
            for member in members:
                member.start()
            for member in members:
                member.await_ready()
            command = [sys.executable, "-m", "benchmarks.chaos_rank", ",".join(each.relay.address for each in members)]
            dawdle = file.with_name("dawdle")
            commands = ([*command, str(rank), str(_RANKS), str(dawdle)] for rank in range(_RANKS))
            ranks = [Rank(stack.enter_context(running(each))) for each in commands]
            (chaos := Chaos(members, ranks, seed, dawdle)).run(faults)
            received = [rank.digests[:] for rank in ranks]

        with feedline_server(file, "--cache-dir", str(file.with_name("other cache"))) as (target, _):
            for rank, theirs in enumerate(received):
                print(f"comparing the {len(theirs):,} batches of rank {rank}", file=sys.stderr)
                with closing(digests(target, rank, _RANKS)) as expected:
                    for step, (one, (other, _)) in enumerate(zip(theirs, expected, strict=False)):
                        if one != other:
                            raise click.ClickException(f"batch {step} of rank {rank} differs from the undisturbed run")

    print("| Fault | Times | Longest wait for a batch: median | Greatest |\n|---|---|---|---|")
    for kind, delays in chaos.delays.items():
        print(f"| {getattr(Chaos, kind).__doc__} | {len(delays)} | {np.median(delays):.2f} s | {max(delays):.2f} s |")
    print(f"\nAfter {faults} faults, all {sum(map(len, received)):,} batches equal those of an undisturbed run.")
    for kind, allowed in _LONGEST_WAITS.items():
        if (longest := max(chaos.delays[kind], default=0.0)) > allowed * slack:
            raise click.ClickException(f"a rank waited {longest:.2f} s after a {kind}, over {allowed * slack:g} s")


if __name__ == "__main__":
    main()
