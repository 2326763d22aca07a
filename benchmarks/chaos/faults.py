"""The faults, and what must hold after each."""

import os
import random
import resource
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click

import feedline
from benchmarks.chaos.fleet import HANG_SECONDS, Member, Rank
from benchmarks.chaos.pipelines import CACHED, FATAL_ROW
from benchmarks.chaos.rank import digest_of

_BATCHES_BETWEEN = 80  # After a fault of a server every rank has to get so many, which is more than it had read ahead.
_READ_AFTER_DAMAGE = 0.2
_BATCHES = 'feedline_batches_total{pipeline="healthy"'
_RELOADS = 'feedline_reloads_total{pipeline="healthy",result="succeeded"}'


def epochs_of_others(target: str) -> dict[str, list[str]]:
    """The digests of an epoch of each pipeline that has a cache or sound code."""
    with feedline.connect(target, timeout=HANG_SECONDS) as client:
        return {name: [*map(digest_of, client.stream(name, batch_size=1000))] for name in (*CACHED, "code")}


class Chaos:
    def __init__(self, members: list[Member], ranks: list[Rank], seed: int, folder: Path, slack: float) -> None:
        self._slack = slack
        self._hurry, self._cache = folder / "hurry", folder / "cache"
        self.others: list[dict[str, list[str]]] = []
        """What the other pipelines have served after each fault that was aimed at one of them."""
        self._members, self._ranks, self._random = members, ranks, random.Random(seed)
        self.delays: dict[str, list[float]] = defaultdict(list)
        """For each fault of a kind, the longest that any rank then waited for a batch."""

    def run(self, count: int, of_servers: float) -> None:
        """`of_servers` is the share of the faults that hit a whole server, each of which takes seconds."""
        whole = {self.kill: 8, self.freeze: 8, self.cut: 16, self.reload: 6, self.upgrade: 1, self.restart_all: 1}
        others = {self.hang: 2, self.crash: 2, self.damage: 47, self.truncate: 47, self.fill_disk: 2}
        faults: list[Callable[[Member], None]] = [*[*whole][:4], *others, *[*whole][4:]][:count]
        while len(faults) < count:
            kinds = whole if self._random.random() < of_servers else others
            faults += self._random.choices([*kinds], [*kinds.values()])
        began = time.monotonic()
        self._await_batches()
        for number, fault in enumerate(faults, 1):
            before = [len(rank.waits) for rank in self._ranks]
            time.sleep(self._random.uniform(0, 0.05))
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

    def hang(self, member: Member) -> None:
        """A user's function hangs on one sample, until its trainer gives up"""
        self._fail(member, "hangs", "hang", timeout=self._slack)

    def crash(self, member: Member) -> None:
        """A user's function has a segmentation fault on one sample"""
        self._fail(member, "crashes", "crash", timeout=HANG_SECONDS)

    def damage(self, member: Member) -> None:
        """64 bytes of a file in the cache are overwritten"""
        self._spoil(lambda file, at: os.pwrite(file, self._random.randbytes(64), at))
        self._read_others_now_and_then(member)

    def truncate(self, member: Member) -> None:
        """A file in the cache is cut short"""
        self._spoil(os.ftruncate)
        self._read_others_now_and_then(member)

    def fill_disk(self, member: Member) -> None:
        """A file in the cache is cut short, and one server can write nothing for half a second"""
        member.limit_files(0)
        self._spoil(os.ftruncate)
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(self._read_others, member)
            time.sleep(0.5)
            member.limit_files(resource.RLIM_INFINITY)
            reading.result()

    def _fail(self, member: Member, name: str, function: str, timeout: float) -> None:
        """The stream must end with an error that names the step and the sample, and other pipelines must go on."""
        with feedline.connect(member.relay.address, timeout=HANG_SECONDS) as patient:
            patient.stream(name, batch_size=1).close()
        try:
            with feedline.connect(member.relay.address, timeout=timeout) as client:
                batches = list(client.stream(name, batch_size=16, shuffle=False))
        except feedline.FeedlineError as error:
            if f"NumpyMap({function})" not in str(error) or f"'steps.csv:{FATAL_ROW}'" not in str(error):
                raise click.ClickException(f"an error of {name!r} lacks the step or the sample: {error}") from None
        else:
            raise click.ClickException(f"{name!r} gave {len(batches)} batches and no error")
        self._read_others(member)

    def _spoil(self, change: Callable[[int, int], object]) -> None:
        """Changes a file of any pipeline at any offset. Each folder is as likely, however many files it has."""
        with suppress(FileNotFoundError, IndexError):  # A repair may be replacing it.
            folder = self._random.choice(sorted(path for path in self._cache.glob("*/*") if path.is_dir()))
            files = sorted(path for path in folder.iterdir() if path.is_file() and path.stat().st_size)
            with self._random.choice(files).open("r+b") as file:
                change(file.fileno(), int(self._random.random() * os.fstat(file.fileno()).st_size))

    def _read_others_now_and_then(self, member: Member) -> None:
        """So that damage also piles up, and is met by a start or a reload."""
        if self._random.random() < _READ_AFTER_DAMAGE:
            self._read_others(member)

    def _read_others(self, member: Member) -> None:
        self.others.append(epochs_of_others(member.relay.address))

    def _restart(self, members: list[Member], number: signal.Signals) -> None:
        for member in members:
            member.await_count(_BATCHES, 0, "a server was not used after its last start")
        for member in members:
            member.stop(number)
        if len(members) == 1:
            self._await_batches()
        for member in members:
            member.start()
        for member in members:
            member.await_ready()

    def _await_batches(self, count: int = _BATCHES_BETWEEN) -> None:
        """The ranks hurry only here, or they would leave a small machine little time for anything else."""
        deadline = time.monotonic() + HANG_SECONDS
        if count > 1:
            self._hurry.touch()
        for index, (rank, had) in enumerate([(rank, len(rank.digests)) for rank in self._ranks]):
            while len(rank.digests) < had + count:
                if rank.process.poll() is not None or time.monotonic() > deadline:
                    raise click.ClickException(f"rank {index} {'hangs' if rank.process.poll() is None else 'failed'}")
                time.sleep(0.01)
        self._hurry.unlink(missing_ok=True)
