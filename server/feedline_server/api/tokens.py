"""Parses the token file and checks callers' tokens. No message quotes the file, since any word may be a secret."""

import hashlib
import hmac
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedline import AccessDeniedError

_SAFE_LENGTH = 16
_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # What HTTP allows in a bearer token.
_NAME = re.compile(r'"([^"]+)"|([^\s,"#]+)')
_NAMES = re.compile(rf"((?:{_NAME.pattern})(?:[\s,]+(?:{_NAME.pattern}))*)[\s,]*?(?:\s#.*)?")


class UnauthenticatedError(AccessDeniedError):
    """The caller has given no valid token or certificate."""


class OutOfScopeError(AccessDeniedError):
    """The caller's token is valid, but does not allow this request."""


@dataclass(frozen=True)
class Scope:
    """The pipelines that a caller may see. `names=None` stands for all pipelines."""

    names: frozenset[str] | None = None

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names

    def among(self, served: Iterable[str]) -> list[str]:
        if not (names := list(filter(self.allows, served))):
            raise OutOfScopeError("the token is for none of the pipelines that this server has")
        return names


EVERYTHING = Scope()


@dataclass(frozen=True)
class _TokenLine:
    line: int
    digest: bytes
    scope: Scope
    is_short: bool


class TokenFile:
    """The tokens in one version of the token file, with the faults of its lines.

    A faulty line admits nobody, and a token that is listed twice counts on neither line. The other lines still hold.
    Only digests are kept and compared, so the time that a comparison takes does not reveal a token's length.
    """

    def __init__(self, path: Path, content: bytes, read_fault: str | None = None) -> None:
        self._path = path
        self.faults = [read_fault] if read_fault else []
        first_lines: dict[bytes, int] = {}
        entries: dict[bytes, _TokenLine] = {}
        for number, line in enumerate(map(str.strip, content.decode("utf-8-sig", "replace").splitlines()), 1):
            if not line or line.startswith("#"):
                continue
            token, rest = [*line.split(maxsplit=1), ""][:2]
            digest = _digest(token)
            try:
                scope = _parse(token, rest)
                if digest in first_lines:
                    raise ValueError(f"line {first_lines[digest]} has the same token; list all its pipelines there")
                entries[digest] = _TokenLine(number, digest, scope, len(token) < _SAFE_LENGTH)
            except ValueError as error:
                self.faults.append(f"{path}, line {number}: {error}")
                entries.pop(digest, None)
            first_lines.setdefault(digest, number)
        self._entries = list(entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def scope_of(self, token: str | None) -> Scope:
        if not token:
            raise UnauthenticatedError("this server needs a token: pass token= to connect(), or set FEEDLINE_TOKEN")
        digest = _digest(token)
        if not (found := [entry for entry in self._entries if hmac.compare_digest(entry.digest, digest)]):
            hint = ", or not on a valid line. The server's log says what is wrong with that file" if self.faults else ""
            raise UnauthenticatedError(f"the token is not in the server's token file{hint}")
        return found[0].scope

    def warnings(self, served: Collection[str]) -> Iterator[str]:
        """Describe what the file may hold but its author probably did not mean."""
        if not self._entries:
            yield f"{self._path} has no token any more, so every call is refused."
        for entry in self._entries:
            where = f"{self._path}, line {entry.line}"
            if entry.is_short:
                yield f"{where}: a token of under {_SAFE_LENGTH} characters can be guessed. Try `openssl rand -hex 24`."
            if entry.scope.names and not entry.scope.names.issubset(served):
                yield f"{where}: a word after the token is not one of the pipelines, which are {', '.join(served)}."


def _parse(token: str, rest: str) -> Scope:
    if "\ufffd" in token + rest.partition("#")[0] or "\0" in token:
        raise ValueError("a token file must be saved as UTF-8")
    if not _TOKEN.fullmatch(token):
        raise ValueError(
            "a token has only letters, digits and -._~+/, and = at its end. Put no quotes around it, and a space "
            "before its pipelines or a comment"
        )
    if not rest or rest.startswith("#"):
        return EVERYTHING
    if not (listed := _NAMES.fullmatch(rest)):
        raise ValueError('expected pipelines after the token, such as: train, "my pipeline"  # and a comment')
    return Scope(frozenset(quoted or bare for quoted, bare in _NAME.findall(listed[1])))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
