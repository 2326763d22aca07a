"""Server and trainer pinned together to one core and to two, and the share of the server's work that holds the GIL."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.gil import gil_share
from benchmarks.race import spread, take_turns
from benchmarks.served import WAYS, prepare
from benchmarks.setting import Setting
from benchmarks.trainer import TRANSPORTS


def run(setting: Setting) -> dict[str, Any]:
    if len(cores := separate_cores()) < 2:
        print(why := "Absent: this needs Linux and two cores.")
        return {"absent": why}
    ways = {way: prepare(way, setting.photos, setting.scratch) for way in setting.chosen(WAYS) if way != "unwarmed"}
    cases = {
        f"{way}, {TRANSPORTS[each]}": (served, each) for way, served in ways.items() for each in setting.transports
    }
    loaders = {
        f"{way}, {name}": replace(served.loader(transport), pinned_to=cores[:count])
        for way, (served, transport) in cases.items()
        for count, name in ((1, "one core"), (2, "two cores"))
    }
    standings = take_turns(loaders, setting.rounds, setting.seconds)
    ratios = {f"{way}, two cores": standings.leads(f"{way}, two cores", [f"{way}, one core"]) for way in cases}
    data = photos.describe(setting.photos)
    print(f"{data}. Medians of {setting.rounds} runs of {setting.seconds:g} s, with the range.\n")
    standings.print("Against one core", {name: spread(values, unit="×") for name, values in ratios.items()})

    print(
        "\nAs py-spy samples it. These are upper bounds: a thread that waits for a core may hold the GIL meanwhile.\n"
    )
    gil = {way: gil_share(*case, setting.peers / "bin" / "py-spy", setting.seconds) for way, case in cases.items()}
    for way, share in gil.items():
        print(f"- {way}: {share}")
    shares = {way: share if isinstance(share, str) else asdict(share) for way, share in gil.items()}
    return {"data": data, **asdict(standings), "ratios": ratios, "gil": shares}


def separate_cores() -> tuple[int, ...]:
    """One hardware thread of each core, since two of the same core are far from twice as fast."""
    cores: dict[str, int] = {}
    for number in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(number), number)
    return tuple(cores.values())
