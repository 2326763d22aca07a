"""What one set of pipelines knows of its users' functions."""

from collections.abc import Callable
from typing import Any

from feedline_server.fingerprint import digest_of_value
from feedline_server.user_code.identity import Identity, identify, name_of


class Functions:
    """Each is identified once, since running it may change what it captures."""

    def __init__(self) -> None:
        self._known: list[tuple[Callable[..., Any], Identity, str]] = []

    def identity(self, function: Callable[..., Any], pipeline: str) -> Identity:
        return self._entry(function, pipeline)[0]

    def recipe(self, function: Callable[..., Any], version: str | None, pipeline: str) -> dict[str, str]:
        """Two objects of one class may differ only in what cannot be described, such as an open database. Those are
        told apart by the first pipeline that uses each."""
        identity, first_user = self._entry(function, pipeline)
        values = digest_of_value([identity.values, first_user]) if identity.opaque else identity.values
        return {"code": identity.text, "captured values": values, "version": version or ""}

    def notes(self, function: Callable[..., Any], pipeline: str) -> list[str]:
        opaque = self.identity(function, pipeline).opaque
        names = ", ".join(opaque[:3]) + " ..." * (len(opaque) > 3)
        return [f"a change to {names} goes unnoticed: give {name_of(function)} a new `version` then"] if opaque else []

    def _entry(self, function: Callable[..., Any], pipeline: str) -> tuple[Identity, str]:
        for other, identity, first_user in self._known:
            if is_same(other, function):
                return identity, first_user
        self._known.append((function, identify(function), pipeline))
        return self._known[-1][1:]


def is_same(one: object, other: object) -> bool:
    """Each look-up of a method makes a new object."""
    return all(getattr(one, part, one) is getattr(other, part, other) for part in ("__self__", "__func__"))
