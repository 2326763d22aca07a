"""Feedline's ways against the peers on one folder. Each lead is over the fastest peer of the same round."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.race import Loader, spread, take_turns
from benchmarks.served import prepare
from benchmarks.setting import Setting
from benchmarks.trainer import TRANSPORTS


def contest(
    setting: Setting,
    folder: Path,
    ways: Iterable[str],
    peers: Mapping[str, tuple[str, Loader]],
    *,
    scaled: bool = False,
    more_steps: Sequence[Any] = (),
) -> dict[str, Any]:
    """`peers` has the title and the loader for each name that `--loaders` takes."""
    served = {
        f"Feedline, {way}": prepare(way, folder, setting.scratch, scaled=scaled, more_steps=more_steps)
        for way in setting.chosen(ways)
    }
    ours = {
        f"{title}, {TRANSPORTS[transport]}": each.loader(transport)
        for title, each in served.items()
        for transport in setting.transports
    }
    theirs = dict(peers[name] for name in setting.chosen(peers))
    installed = {title: loader for title, loader in theirs.items() if Path(loader.python).exists()}
    standings = take_turns(ours | installed, setting.rounds, setting.seconds, may_fail=installed)
    standings.absent.update({title: "the peers are not installed" for title in theirs if title not in installed})
    leads = {title: standings.leads(title, standings.runs.keys() - ours.keys()) for title in ours}
    warmings = {title: each.warming for title, each in served.items() if each.warming}

    print(f"{photos.describe(folder)}. Medians of {setting.rounds} runs of {setting.seconds:g} s, with the range.\n")
    heading = "Lead over the fastest peer" + " that ran" * bool(standings.absent)
    standings.print(heading, {title: spread(leads[title], unit="×") for title in ours})
    for title, warming in warmings.items():
        print(f"\n{title}: {warming}")
    return {
        "data": photos.describe(folder),
        **asdict(standings),
        "leads": leads,
        "warming": {title: asdict(warming) for title, warming in warmings.items()},
    }
