"""What the first process asks of a sibling. Each order gets one answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from feedline.v1 import feedline_pb2 as pb


@dataclass(frozen=True)
class Prepare:
    """Open the pipelines anew, and expect these fingerprints. The answer is None, or why that has failed."""

    fingerprints: Mapping[str, str]


@dataclass(frozen=True)
class Publish:
    """Answer `GetStatus` with this, the whole server's, from now on."""

    status: pb.Status


class Do(Enum):
    REPORT = auto()
    ADOPT = auto()
    DISCARD = auto()


Order: TypeAlias = Prepare | Publish | Do
