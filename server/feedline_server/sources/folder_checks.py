"""Layouts of folders that are not the classes of one split that they would be taken for."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence

from feedline_server.cache.entries import UnwritableError, obtain
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.sources.base import Context
from feedline_server.sources.listing import Listing, as_text
from feedline_server.sources.splits import any_held_out, named_as_splits, split_of_place, splits_of_files
from feedline_server.storage import Place

_PHOTO_FOLDER = re.compile(r"(.*[\W_]|jpeg|png)?(images?|imgs?|photos?)", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(.*[\W_])?(masks?|labels?|annotations?|segmentation\w*|gt|ground.?truths?)", re.IGNORECASE)
_WORTH_KEEPING = 1000  # Names.
_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_LEAST_SHARE = 0.05


def refuse_masks(root: Place, folders: list[str]) -> None:
    photos = next(filter(_PHOTO_FOLDER.fullmatch, folders), None)
    masks = next(filter(_MASK_FOLDER.fullmatch, folders), None)
    if photos and masks:
        raise PipelineError(
            f'{root}: "{photos}" and "{masks}" look like photos and their masks, not like two classes. '
            "To serve them in pairs, save this as pipelines.yaml and serve that file:\n\n"
            "pipelines:\n"
            "  train:\n"
            "    source:\n"
            "      type: join\n"
            "      sources:\n"
            f"        - {{type: image_folder, path: {json.dumps(str(root.absolute() / photos))}, classes: []}}\n"
            f"        - {{type: image_folder, path: {json.dumps(str(root.absolute() / masks))}, classes: [], "
            "field: mask}\n"
            "    fields: {mask: {kind: mask, fill: 255}}\n"
            "    steps: [{random_resized_crop: {size: 256}}, random_flip]\n"
            "    features: image\n"
            "    labels: mask\n\n"
            "If they are classes after all, list them under `classes:`."
        )


def refuse_inner_splits(root: Place, listing: Listing) -> None:
    for top, inner in listing.inner_folders.items():
        splits = named_as_splits(sorted(map(as_text, inner)))
        if len(splits) > 1 or len(splits) == len(inner):
            raise PipelineError(
                f'{root}: "{as_text(top)}" is divided into splits ({", ".join(splits)}), and as a class '
                f"would merge them. Serve {root / as_text(top)} itself; or list the classes under `classes:`"
            )


def refuse_named_splits(root: Place, listing: Listing, context: Context, *, has_classes: bool) -> None:
    """For splits that are named further down. A folder that is itself a split may have files from any."""
    if has_classes and split_of_place(root.absolute()):
        return

    def names() -> list[str]:
        paths = (as_text(listing.name(index)) for index in range(len(listing)))
        # Without classes, train_1.jpg beside test_1.jpg can only be told apart by what is joined to them.
        return [*map(below_class, paths)] if has_classes else [path.rpartition("/")[0] + "/" for path in paths]

    if pair := merged_splits(names, len(listing), [as_text(listing.root), has_classes], listing.fingerprint(), context):
        advice = "list the `classes:`, or set `classes: []` if there are none" if has_classes else "use `type: mix`"
        raise PipelineError(
            f'{root}: "{pair[0]}" and "{pair[1]}" look like different splits, and would be merged. Give each split a '
            f"folder of its own, and a pipeline with that `path`; or, to serve them together, {advice}"
        )


def merged_splits(
    names: Callable[[], list[str]], count: int, owner: object, stamp: object, context: Context
) -> Sequence[str] | None:
    """Two of so many samples' paths, if one is held out and the other is not of its split. For many samples the answer
    is kept in the cache, so that a restart with the same `stamp` need not go through the `names`."""
    if count >= _WORTH_KEEPING:
        folder = context.cache_dir / "tables" / digest_of_value(["merged splits", owner])
        with contextlib.suppress(UnwritableError):
            what = "the check of a source's names for splits"
            entry = obtain(folder, digest_of_value(stamp), lambda _: {"pair": _merged(names())}, context.progress, what)
            pair: Sequence[str] | None = entry.contents["pair"]
            return pair
    return _merged(names())


def _merged(names: Sequence[str]) -> tuple[str, str] | None:
    """A stray `test.jpg` among photos is no split."""
    if not any_held_out(names):
        return None
    series = [name.translate(_DIGITS_AS_ZEROS) for name in names]  # Far fewer of these differ.
    members = splits_of_files(set(series))
    splits = [members[name].split if name in members else "" for name in series]
    counts = Counter(splits)
    for split, size in counts.items():
        is_a_split = counts["train"] > counts[""] or size >= max(2, _LEAST_SHARE * len(names))
        if split not in ("", "train") and is_a_split and len(counts) > 1:
            return names[splits.index(split)], next(n for n, other in zip(names, splits, strict=True) if other != split)
    return None


def below_class(path: str) -> str:
    """A file's relative path without its top-level folder, whose name is a class's."""
    return path.partition("/")[2] or path
