"""The base of every format's source."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, ClassVar

from feedline_server.definition import definition
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.tabular.chunks import Chunks, DataFile, Scan


@definition
class FileSource(Source):
    """Samples in files of one format. `path` is a file, a folder, a pattern, or a list of them.

    Attributes:
        dtypes: The type of a field, by name or pattern, where the inferred one is not wanted.
        defaults: What stands for a missing value, by field name or pattern.
    """

    parser_version: ClassVar[int] = 1
    """Indexes are rebuilt when this changes."""
    typed: ClassVar[bool] = True
    """Whether the format stores its numbers' types. If not, fractions are served as float32."""
    sparse: ClassVar[bool] = False
    """Whether a record may lack fields that others have. If not, files with different columns are an error."""

    path: Path | Sequence[Path]
    _: KW_ONLY
    dtypes: Mapping[str, str] | None = None
    defaults: Mapping[str, Any] | None = None

    @classmethod
    @abstractmethod
    def recognizes(cls, path: Path) -> bool:
        """Whether a file found in a folder is of this format. Quick, and never raises."""

    @abstractmethod
    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        """Read all files in order. Raises a PipelineError that names the file and the cause if that cannot be done."""

    def open(self, context: Context) -> Reader:
        raise NotImplementedError
