"""Lists in messages, which may be of any length."""

from collections.abc import Collection
from itertools import islice


def few(items: Collection[str], shown: int = 5) -> str:
    """The first ones, and how many more there are."""
    return ", ".join(islice(items, shown)) + (f" and {len(items) - shown:,} more" if len(items) > shown else "")


def elided(items: Collection[str], shown: int = 5) -> str:
    """The first ones, and dots if there are more."""
    return ", ".join(islice(items, shown)) + " ..." * (len(items) > shown)


def quoted(items: Collection[str]) -> list[str]:
    return [f'"{item}"' for item in items]
