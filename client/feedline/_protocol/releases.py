"""Names the forms that earlier releases gave a pipeline of videos or sounds, which their saved states refer to.

Those releases knew such samples by a digest of all their decoded values, and counted a damaged file as one sample. A
server opens such a form only when it is asked for by name, since it may have to decode every file for it.
"""

from collections.abc import Mapping

RECORDINGS = "recordings"
"""The aspect of the order fingerprint that covers the files of videos or sounds, and how they are cut into samples."""
FIRST, SECOND = RELEASES = "release-1", "release-2"
"""Each is also an aspect of its form. That has the value of today's `RECORDINGS` if the samples have kept their ids."""


def name_in(release: str, name: str) -> str:
    return f"{name}@{release}"


def split_name(name: str) -> tuple[str, str]:
    """Returns a pipeline's own name, and the release that is asked for, if any."""
    own, _, release = name.rpartition("@")
    return (own, release) if own and release in RELEASES else (name, "")


def without_releases(order: Mapping[str, str]) -> dict[str, str]:
    return {aspect: value for aspect, value in order.items() if aspect not in RELEASES}
