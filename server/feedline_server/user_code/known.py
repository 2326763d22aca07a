"""What one set of pipelines knows of its users' functions."""

from collections.abc import Callable, Iterable
from typing import Any

from feedline_server.fingerprint import digest_of_value
from feedline_server.shortening import elided
from feedline_server.user_code.identity import Identity, identify, name_of


class Functions:
    """Each is identified once, and before any has run, since running one may change what it captures."""

    def __init__(self, uses: Iterable[tuple[Callable[..., Any], str]] = ()) -> None:
        """Each function comes with the name of a pipeline that uses it."""
        self._known: list[tuple[Callable[..., Any], Identity, str]] = []
        for function, pipeline in uses:
            self._entry(function, pipeline)

    def identity(self, function: Callable[..., Any], pipeline: str) -> Identity:
        return self._entry(function, pipeline)[0]

    def recipe(self, function: Callable[..., Any], version: str | None, pipeline: str) -> dict[str, str]:
        """Two objects of one class may differ only in what cannot be described, such as an open database. Such twins
        are told apart by the first pipeline that uses each, and by their order within it."""
        identity, first_user = self._entry(function, pipeline)
        twins = [(other, user) for other, theirs, user in self._known if identity.opaque and theirs == identity]
        values = identity.values
        if len(twins) > 1:
            order = [is_same(other, function) for other, user in twins if user == first_user].index(True)
            values = digest_of_value([values, first_user, order])
        return {"code": identity.text, "captured values": values, "version": version or ""}

    def notes(self, function: Callable[..., Any], pipeline: str) -> list[str]:
        opaque = self.identity(function, pipeline).opaque
        names = elided(opaque, 3)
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
