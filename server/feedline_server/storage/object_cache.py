"""Keeps local copies of what was read from object storage, within a size limit that all processes share.

Each copy is a file with a checksum, named after the object's URL, ETag and range, in one of 256 subfolders. A ledger
records the bytes in each subfolder. Writers take turns under a lock and update the ledger first, so a killed writer
never leaves more on disk than the ledger says. Readers take no lock.
"""

import contextlib
import hashlib
import logging
import math
import os
import random
import time
from array import array
from collections.abc import Mapping
from pathlib import Path

from feedline_server.core.fingerprint import digest
from feedline_server.host.locks import file_lock
from feedline_server.storage.pieces import Piece
from feedline_server.storage.tfrecord_frames import TRAILER_BYTES, crc32c, trailer_of

VERSION = 1
FOLDER = "objects"
WHAT = "copies of what was read from object storage"
# An epoch reads everything once. Making room by dropping the oldest copy would drop each just before it is needed.
KEPT_SECONDS = 3600.0
_SUBFOLDERS = 256
_LEDGER = "ledger"
_DISK_BLOCK = 4096
_LOCK_SECONDS = 0.5
_SWEEP_PAUSE_SECONDS = 1.0
_FAULT_SECONDS = 30.0
_log = logging.getLogger("feedline")


class ObjectCache:
    """The disk cache of objects. Any fault in it counts as a miss, and never fails a read."""

    def __init__(self, cache_dir: Path, capacity: int) -> None:
        self._folder = cache_dir / FOLDER / digest(b"objects %d" % VERSION)
        self._capacity = capacity
        self._last_swept = random.Random().randrange(_SUBFOLDERS)
        self._sweeps_from = self._writes_from = 0.0
        self._warned = False

    def has(self, piece: Piece) -> bool:
        return os.path.exists(self._place(piece)[1])

    def get(self, piece: Piece) -> bytes | None:
        try:
            file = os.open(self._place(piece)[1], os.O_RDONLY)
        except OSError:
            return None
        try:
            content = os.read(file, piece.size + TRAILER_BYTES)
            with contextlib.suppress(PermissionError):  # The copy belongs to another user.
                os.utime(file)
        except OSError:
            return None
        finally:
            os.close(file)
        data = content[: piece.size]
        return data if content[piece.size :] == trailer_of(crc32c(data)) else None

    def put(self, fetched: Mapping[Piece, bytes]) -> None:
        """Stores as many of the pieces as there is room for, and marks the cache as being in use."""
        if time.monotonic() < self._writes_from:
            return
        # Without an ETag, a change of the object would go unnoticed.
        copies = [(*self._place(piece), data) for piece, data in fetched.items() if piece.state.version]
        try:
            if copies:
                # Pruning takes the same lock to remove the folder. A frozen holder must not stall the readers.
                with file_lock(self._folder.with_suffix(".lock"), _LOCK_SECONDS):
                    self._folder.mkdir(exist_ok=True)
                    self._write(copies)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(self._folder)
        except TimeoutError:
            self._writes_from = time.monotonic() + 10 * _LOCK_SECONDS
        except OSError as error:
            self._writes_from = time.monotonic() + _FAULT_SECONDS
            if not self._warned:
                self._warned = True
                _log.warning("Objects are not being cached in %s: %s.", self._folder.parent, error.strerror or error)

    def _place(self, piece: Piece) -> tuple[int, str]:
        name = hashlib.blake2b(repr(piece[:4]).encode(), digest_size=16).hexdigest()
        return int(name[:2], 16), f"{self._folder}/{name[:2]}/{name[2:]}"

    def _write(self, copies: list[tuple[int, str, bytes]]) -> None:
        used = _ledger(self._folder)
        self._make_room(used, sum(_on_disk(len(data) + TRAILER_BYTES) for _, _, data in copies))
        room, chosen = self._capacity - sum(used), []
        for subfolder, path, data in copies:
            # An existing copy is damaged or was just written by another process. The ledger already counts it.
            size = 0 if os.path.exists(path) else _on_disk(len(data) + TRAILER_BYTES)
            if size <= room:
                room -= size
                used[subfolder] += size
                chosen.append((path, data))
        _write_file(f"{self._folder}/{_LEDGER}", used.tobytes())
        for path, data in chosen:
            _write_file(path, data)

    def _make_room(self, used: "array[int]", wanted: int) -> None:
        for _ in range(_SUBFOLDERS):
            is_over = (total := sum(used)) > self._capacity  # The limit has been lowered.
            if total + wanted <= self._capacity or (not is_over and time.monotonic() < self._sweeps_from):
                return
            subfolder = self._last_swept = (self._last_swept + 1) % _SUBFOLDERS
            if before := used[subfolder]:
                used[subfolder] = _sweep(self._folder, subfolder, math.inf if is_over else time.time() - KEPT_SECONDS)
                if used[subfolder] == before:
                    self._sweeps_from = time.monotonic() + _SWEEP_PAUSE_SECONDS


def stored_bytes(folder: Path) -> int:
    return sum(_ledger(folder))


def _ledger(folder: Path) -> "array[int]":
    """Returns the bytes in each subfolder. If the ledger is lost or damaged, the files are counted instead."""
    with contextlib.suppress(FileNotFoundError):
        content = (folder / _LEDGER).read_bytes()
        if content[8 * _SUBFOLDERS :] == trailer_of(crc32c(content[: 8 * _SUBFOLDERS])):
            return array("q", content[: 8 * _SUBFOLDERS])
    return array("q", (_sweep(folder, subfolder, -math.inf) for subfolder in range(_SUBFOLDERS)))


def _sweep(folder: Path, subfolder: int, used_before: float) -> int:
    """Removes a subfolder's copies that were last used before a time, and returns the size of the others."""
    kept = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder / f"{subfolder:02x}") as copies:
        for copy in copies:
            with contextlib.suppress(FileNotFoundError):
                if (status := copy.stat()).st_mtime < used_before:
                    os.unlink(copy)
                else:
                    kept += _on_disk(status.st_size)
    return kept


def _write_file(path: str, data: bytes) -> None:
    """Writes a file in place. A reader that meets half of it notices by the checksum."""
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.mkdir(os.path.dirname(path))
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.writev(file, [data, trailer_of(crc32c(data))])
    finally:
        os.close(file)


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
