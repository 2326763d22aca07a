"""Removes from a cache what the first release made of pictures that it misread.

A cache's keys do not say what kind of file each picture was, and those of ordinary photos must stay valid. So the
packs that a store has when it is first met are listed as unchecked, and each is held against its files once.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.packs import PACK, DamagedError, PartFile, load_pack
from feedline_server.cache.stores import Store
from feedline_server.core.errors import unwritable
from feedline_server.core.samples import Ids
from feedline_server.sources.base import Context, Reader
from feedline_server.steps.pictures import Mask
from feedline_server.steps.render import Render
from feedline_server.steps.stages import Route
from feedline_server.storage.watch import retrying

_UNCHECKED = "unchecked.json"
_READ_TOGETHER = 16
# TIFF, HEIC and BMP with a palette.
_MISREAD_IMAGES = re.compile(rb"II[*+]\0|MM\0[*+]|....ftyp(?!avi)|BM.{12}(?:\x0c|.{14}[\1\4\x08])", re.S)
# All but JPEG, and PNG in grey, with a palette or in 8-bit colour.
_MISREAD_MASKS = re.compile(rb"(?!\xff\xd8|\x89PNG.{20}(?:.[\0\3]|\x08\x02))", re.S)
_ORDINARY_NAMES = (".jpg", ".jpeg", ".png", ".webp")


def remove_misread(
    reader: Reader, route: Route, recipe: Mapping[str, str], keys: NDArray[Any], what: str, context: Context
) -> None:
    """`keys` are those of the reader's samples in the store of that `recipe`."""
    if not route.renders:
        return
    folder = Store.of(context.cache_dir, recipe).folder
    try:
        names, is_listed = json.loads((folder / _UNCHECKED).read_bytes()), True
    except (OSError, ValueError):
        names, is_listed = sorted(path.name for path in folder.glob(f"*{PACK}")), False
    unchecked = []
    if names:
        wanted = keys.view("S16")
        order = wanted.argsort()
        with context.progress(f"Checking the pictures in {what}", "packs", len(names)) as advance:
            for name in names:
                advance(1)
                try:
                    pack = load_pack(folder / name)
                except (FileNotFoundError, DamagedError):
                    continue
                theirs = pack.keys.view("S16")
                ids = order[wanted.searchsorted(theirs, sorter=order).clip(max=len(order) - 1)]
                ours = wanted[ids] == theirs
                if _may_be_misread(reader, route, ids[ours], pack.bad[ours] > 0):
                    try:
                        pack.path.unlink(missing_ok=True)
                    except OSError as error:
                        raise unwritable(f"{what}, whose pictures are now read differently", folder, error) from None
                elif not ours.all():  # The rest may be another pipeline's.
                    unchecked.append(name)
    if not is_listed or unchecked != names:
        with contextlib.suppress(OSError):  # A read-only store is checked at each start.
            folder.mkdir(parents=True, exist_ok=True)
            with PartFile(folder / _UNCHECKED) as file:
                file.write(json.dumps(unchecked).encode())
                file.commit()


def _may_be_misread(reader: Reader, route: Route, ids: Ids, were_bad: NDArray[np.bool_]) -> bool:
    pictures = [picture for stage in route.stages if isinstance(stage, Render) for picture in stage.pictures]
    masks = {picture.name for picture in pictures if isinstance(picture, Mask)}
    files = {name for name in route.fields if reader.schema[name].dtype.kind == "S" and not reader.schema[name].shape}
    if masks - route.fields:  # Users' code has renamed them, so any file may be one.
        masks = files
    if len(files) == 1 and masks.isdisjoint(files):  # This spares a large folder of photos from being read through.
        ids = ids[were_bad | ~np.array([key.lower().endswith(_ORDINARY_NAMES) for key in reader.keys(ids)], bool)]
    for start in range(0, len(ids) if files else 0, _READ_TOGETHER):
        reader.read(samples := reader.slice(ids[start : start + _READ_TOGETHER]), files, retrying)
        for name in files:
            misread = _MISREAD_MASKS if name in masks else _MISREAD_IMAGES
            if any(map(misread.match, samples.fields[name][samples.good()])):
                return True
    return False
