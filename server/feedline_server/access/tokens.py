"""The token file. No message quotes it, since any word in it may be a secret."""

import hashlib
import hmac
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedline import AccessDeniedError, InvalidRequestError

_SAFE_LENGTH = 16
_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # What HTTP allows in a bearer token.
_NAME = re.compile(r'"([^"]+)"|([^\s,"#]+)')
_NAMES = re.compile(rf"((?:{_NAME.pattern})(?:[\s,]+(?:{_NAME.pattern}))*)[\s,]*?(?:\s#.*)?")


class StrangerError(AccessDeniedError):
    """The caller has not shown who it is."""


class OutOfScopeError(AccessDeniedError):
    """The caller's token is good, but not for this."""


@dataclass(frozen=True)
class Scope:
    """The pipelines that a caller may know of. None stands for all."""

    names: frozenset[str] | None = None

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names

    def among(self, served: Iterable[str]) -> list[str]:
        if not (names := list(filter(self.allows, served))):
            raise OutOfScopeError("the token is for none of the pipelines that this server has")
        return names


EVERYTHING = Scope()


@dataclass(frozen=True)
class _Entry:
    line: int
    digest: bytes
    scope: Scope
    is_short: bool


class Tokens:
    """Only their digests are kept. Those are all of one length, so a comparison does not give that away either."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path = path
        try:
            lines = content.decode("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{path}: a token file must be saved as UTF-8") from None
        entries: dict[bytes, _Entry] = {}
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith("#"):
                entry = self._parse(number, line)
                if (first := entries.setdefault(entry.digest, entry)) is not entry:
                    raise self._mistake(number, f"line {first.line} has the same token; list all its pipelines there")
        self._entries = list(entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def scope_of(self, token: str | None) -> Scope:
        if not token:
            raise StrangerError("this server needs a token: pass token= to connect(), or set FEEDLINE_TOKEN")
        digest = _digest(token)
        if not (found := [entry for entry in self._entries if hmac.compare_digest(entry.digest, digest)]):
            raise StrangerError("the token is not in the server's token file")
        return found[0].scope

    def doubts(self, served: Collection[str]) -> Iterator[str]:
        """What is allowed, and probably not meant."""
        if not self._entries:
            yield f"{self._path} has no token any more, so every call is refused."
        for entry in self._entries:
            where = f"{self._path}, line {entry.line}"
            if entry.is_short:
                yield f"{where}: a token of under {_SAFE_LENGTH} characters can be guessed. Try `openssl rand -hex 24`."
            if entry.scope.names and not entry.scope.names.issubset(served):
                yield f"{where}: a word after the token is not one of the pipelines, which are {', '.join(served)}."

    def _parse(self, number: int, line: str) -> _Entry:
        token, rest = [*line.split(maxsplit=1), ""][:2]
        if not _TOKEN.fullmatch(token):
            raise self._mistake(
                number,
                "a token has only letters, digits and -._~+/, and = at its end. Put no quotes around it, and a space "
                "before its pipelines or a comment",
            )
        scope = EVERYTHING
        if rest and not rest.startswith("#"):
            if not (listed := _NAMES.fullmatch(rest)):
                raise self._mistake(
                    number, 'expected pipelines after the token, such as: train, "my pipeline"  # and a comment'
                )
            scope = Scope(frozenset(quoted or bare for quoted, bare in _NAME.findall(listed[1])))
        return _Entry(number, _digest(token), scope, len(token) < _SAFE_LENGTH)

    def _mistake(self, line: int, what: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._path}, line {line}: {what}")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
