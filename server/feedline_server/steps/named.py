"""What steps and batch steps have in common."""

from typing import Any, ClassVar

from feedline_server.core.definition import describe
from feedline_server.sources.base import Context


class NamedStep:
    types: ClassVar[dict[str, Any]]
    """By name. Steps and batch steps each have their own, and no name may be in both."""
    name: ClassVar[str]
    """Its name in YAML. It also keys the step's draws, so it never changes."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            cls.types[name] = cls

    def recipe(self, context: Context) -> dict[str, Any]:
        """What decides its result, for fingerprints and caches, by the names that people know those parts by."""
        return {"steps": describe(self)}
