"""`feedline cache ls` and `feedline cache prune`."""

import json
import time
from datetime import datetime
from typing import Any

import click

from feedline._display.options import json_flag, option
from feedline._display.terminal import printable, size_text
from feedline_server.cache.inventory import CachedItem, items_in, remove_leftovers
from feedline_server.commands import options
from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.opening import CacheSettings

_DAY = 86_400
_ID_SHOWN = 8


@click.group()
def cache() -> None:
    """Show and free the disk space that caches and indexes take."""


@cache.command()
@json_flag
@options.settings(CacheSettings(), "cache_dir")
def ls(settings: CacheSettings, as_json: bool) -> None:
    """List the cache's entries with their ids, sizes and last use, the latest first."""
    items = items_in(folder := settings.folder)
    total = sum(item.size for item in items)
    if as_json:
        click.echo(json.dumps({"entries": [*map(_as_json, items)], "stored_bytes": total}, indent=2))
    else:
        click.echo("\n".join([*map(_line, items), printable(f"{size_text(total)} in {folder}")]))


@cache.command()
@click.argument("ids", nargs=-1)
@option(
    "--older-than",
    type=click.FloatRange(0),
    default=30.0,
    metavar="DAYS",
    help="Remove the entries that have not been used for this many days.",
)
@option("--all", "everything", is_flag=True, help="Remove every entry that is not in use, whatever its age.")
@option("--dry-run", is_flag=True, help="List what would be removed, and remove nothing.")
@json_flag
@options.settings(CacheSettings(), "cache_dir")
def prune(
    ids: tuple[str, ...], settings: CacheSettings, older_than: float, everything: bool, dry_run: bool, as_json: bool
) -> None:
    """Remove entries from the cache.

    IDS are ids from `feedline cache ls`, or their first characters. Without IDS, the command removes the entries that
    have not been used lately, and the cached samples of inputs that have changed since.

    Samples that a running process uses are left alone. Whatever is removed is made again when it is needed.
    """
    items = items_in(folder := settings.folder)
    old = [item for item in items if everything or time.time() - item.last_used >= older_than * _DAY]
    chosen = list(dict.fromkeys(_find(items, start) for start in ids)) or old
    try:
        removed = [item for item in chosen if dry_run or item.remove()]
        freed = sum(item.size for item in removed)
        if not ids:
            freed += sum(item.tidy(dry_run) for item in items if item not in chosen)
        if not dry_run:
            remove_leftovers(folder)
    except OSError as error:
        raise PipelineError(f"{error.filename}: cannot be removed: {error.strerror}") from None
    in_use = [item for item in chosen if item not in removed]
    if as_json:
        report = {"removed": [*map(_as_json, removed)], "in_use": [*map(_as_json, in_use)], "freed_bytes": freed}
        click.echo(json.dumps(report, indent=2))
    else:
        lines = [*map(_line, removed), *(f"{_line(item)} (in use, so it stays)" for item in in_use)]
        click.echo("\n".join([*lines, f"{'Would free' if dry_run else 'Freed'} {size_text(freed)}."]))


def _find(items: list[CachedItem], start: str) -> CachedItem:
    if len(found := [item for item in items if item.id.startswith(start) or _short_id(item) == start]) != 1:
        raise PipelineError(
            f"{len(found) or 'no'} entries have an id that starts with {start!r}; see `feedline cache ls`"
        )
    return found[0]


def _short_id(item: CachedItem) -> str:
    digest, dash, number = item.id.partition("-")
    return digest[:_ID_SHOWN] + dash + number


def _line(item: CachedItem) -> str:
    used = datetime.fromtimestamp(item.last_used)
    return printable(
        f"{_short_id(item):<10}  {item.kind:<8}  {size_text(item.size):>9}  {used:%Y-%m-%d %H:%M}  {item.what}"
    )


def _as_json(item: CachedItem) -> dict[str, Any]:
    used = datetime.fromtimestamp(item.last_used).astimezone().isoformat(timespec="seconds")
    return {"id": item.id, "kind": item.kind, "what": item.what, "stored_bytes": item.size, "last_used": used}
