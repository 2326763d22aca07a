"""Real servers and ranks under seeded faults. Every byte is compared with an undisturbed run.

The ranks read a healthy pipeline over both transports, while the faults hit servers, other pipelines and the cache.
It passes if every batch is equal, every reload succeeds, each server that returns is used again, the error of each hang
and crash names the step and the sample, and no rank waits longer than --slack allows.
"""

import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import click
import numpy as np

from benchmarks.chaos.faults import Chaos, epochs_of_others
from benchmarks.chaos.fleet import Member, Rank
from benchmarks.chaos.pipelines import write_data
from benchmarks.chaos.rank import digests
from benchmarks.processes import cap_memory, feedline_server, running

_TRANSPORTS = ("auto", "grpc", "auto")  # Of each rank.
_RANKS = len(_TRANSPORTS)
_LONGEST_WAITS = {"kill": 2.0, "freeze": 10.0}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--faults", type=click.IntRange(1), default=200, help="The first eleven are one of each kind.")
@click.option("--of-servers", type=click.FloatRange(0, 1), default=0.3, help="The share that hit a whole server.")
@click.option("--servers", type=click.IntRange(2), default=3, help="The first has two processes.")
@click.option("--seed", default=0)
@click.option("--slack", default=1.0, help="Multiplies the waits: 1 s on a hang, 2 s on a kill, 10 s on a freeze.")
def main(faults: int, of_servers: float, servers: int, seed: int, slack: float) -> None:
    cap_memory()
    with tempfile.TemporaryDirectory() as scratch:
        file = write_data(Path(scratch))
        with ExitStack() as stack:
            members = [Member(file, 1 if number else 2, stack) for number in range(servers)]
            for member in members:
                member.start()
            for member in members:
                member.await_ready()
            command = [sys.executable, "-m", "benchmarks.chaos.rank", ",".join(each.relay.address for each in members)]
            hurry = file.with_name("hurry")
            commands = ([*command, str(rank), str(_RANKS), _TRANSPORTS[rank], str(hurry)] for rank in range(_RANKS))
            ranks = [Rank(stack.enter_context(running(each))) for each in commands]
            (chaos := Chaos(members, ranks, seed, file.parent, slack)).run(faults, of_servers)
            received = [rank.digests[:] for rank in ranks]

        with feedline_server(file, "--cache-dir", str(file.with_name("other cache"))) as (target, _):
            quiet = epochs_of_others(target)
            for name in (name for served in chaos.others for name in quiet if served[name] != quiet[name]):
                raise click.ClickException(f"an epoch of {name!r} differs from the undisturbed run")
            for rank, theirs in enumerate(received):
                print(f"comparing the {len(theirs):,} batches of rank {rank}", file=sys.stderr)
                with closing(digests(target, rank, _RANKS)) as expected:
                    for step, (one, (other, *_)) in enumerate(zip(theirs, expected, strict=False)):
                        if one != other:
                            raise click.ClickException(f"batch {step} of rank {rank} differs from the undisturbed run")

    print("| Fault | Times | Longest wait for a batch: median | Greatest |\n|---|---|---|---|")
    for kind, delays in chaos.delays.items():
        print(f"| {getattr(Chaos, kind).__doc__} | {len(delays)} | {np.median(delays):.2f} s | {max(delays):.2f} s |")
    print(f"\nAfter {faults} faults, all {sum(map(len, received)):,} batches equal those of an undisturbed run.")
    print(f"So do {len(chaos.others):,} epochs of each pipeline whose cache or workers the faults were aimed at.")
    for number, rank_process in enumerate(ranks):
        print(f"Rank {number} has used {' and '.join(sorted(rank_process.transports))}.")
    print("The error of each hang and each crash has named the step and the sample.")
    if sys.platform == "linux" and len({each for rank in ranks for each in rank.transports}) < 2:
        raise click.ClickException("only one transport was used")
    for kind, allowed in _LONGEST_WAITS.items():
        if (longest := max(chaos.delays[kind], default=0.0)) > allowed * slack:
            raise click.ClickException(f"a rank waited {longest:.2f} s after a {kind}, over {allowed * slack:g} s")


if __name__ == "__main__":
    main()
