"""Reads the rows of an .npy file with plain reads, since a mapped file that is cut meanwhile would end the process."""

import math
import tokenize
from io import BufferedReader
from pathlib import Path

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column


class ArrayFile:
    """An array in a file, whose first axis counts the samples. `what` names it in messages."""

    def __init__(self, path: Path, what: str) -> None:
        self._path, self._what = path, what
        try:
            # This is NumPy's only public way to read every version of the header. The mapping is never touched.
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, OSError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
            if "Python objects" in str(error):
                raise PipelineError(
                    f"{what} holds pickled Python objects, which are never loaded. Save it with a dtype of numbers or "
                    "text"
                ) from None
            raise self._unreadable("it is cut short" if "mmap length" in str(error) else error) from None
        if not array.ndim:
            raise PipelineError(
                f"{what} is a single value, with no axis of samples. Leave it out of `path` or `arrays:`"
            )
        self.dtype, self.shape = array.dtype, array.shape
        self.row_bytes: int = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._offset, self._is_by_row = array.offset, array.flags.c_contiguous

    def __len__(self) -> int:
        return int(self.shape[0])

    def rows(self, start: int, stop: int) -> Column:
        data = np.empty((stop - start) * self.row_bytes, np.uint8)
        with self._path.open("rb") as file:
            if self._is_by_row:
                self._read(file, start * self.row_bytes, data)
            else:  # In Fortran's order, each element's values for all rows lie together.
                size = self.dtype.itemsize
                for element, values in enumerate(data.reshape(-1, (stop - start) * size)):
                    self._read(file, (element * len(self) + start) * size, values)
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data, order="C" if self._is_by_row else "F")

    def _read(self, file: BufferedReader, offset: int, out: Column) -> None:
        file.seek(self._offset + offset)
        if file.readinto(out.data) != len(out):
            raise self._unreadable("it is cut short")

    def _unreadable(self, cause: object) -> PipelineError:
        return PipelineError(f"{self._what} cannot be read as a NumPy array: {cause}. Replace the file")
