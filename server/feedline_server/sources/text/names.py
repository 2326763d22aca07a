"""Whether a row of text above other text names the columns."""

import re
from collections import Counter
from collections.abc import Sequence

from feedline_server.sources.text.sample import is_value

_NAME = re.compile(r"[^\W\d][\w.-]*( [\w()/%-]+){0,3}")
_FILE = re.compile(r".+\.(jpe?g|png|bmp|gif|tiff?|webp|wav|mp[34]|flac|ogg|txt|npy|json|pdf|com|org|net)", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_USUAL_WORDS = """
    abstract address annotation answer article audio author body caption category chosen city class code col column
    comment company completion content context country date definition description doc document email emotion en english
    entity file filename filepath first full gender genre group headline hypothesis id image img input instruction
    intent item key keyword label lang language last lemma link location message name note output paragraph passage path
    phrase premise product prompt query question rejected reply response review sentence sentiment source speaker
    species split src state status subject summary tag target term text tgt title token topic transcript transcription
    translation tweet type url user username utterance value word x y
"""
_USUAL = frozenset(_USUAL_WORDS.split())
# Sentences as short as names, with which lists of phrases and dialogues begin.
_SAYINGS = frozenset({"hello", "hi", "hey", "thanks", "thank you", "good morning", "goodbye", "welcome"})
_LONGEST_NAME = 40
_ENOUGH_ROWS = 5
"""With fewer, a short first cell differs from those below it by chance."""


def is_name(cell: str) -> bool:
    return len(cell) <= _LONGEST_NAME and bool(_NAME.fullmatch(cell)) and cell[-1] != "." and not _FILE.fullmatch(cell)


def are_names(columns: Sequence[tuple[str, Sequence[str]]]) -> bool | None:
    """Takes each column's first cell and the filled ones below. None if the row may as well be names as data."""
    count = len(columns)
    recurring = sum(cell in below for cell, below in columns)
    usual = sum(_is_usual_name(cell, below) for cell, below in columns)
    unlike = [below for cell, below in columns if is_name(cell) and _is_unlike(cell, below)]
    all_names = all(is_name(cell) for cell, _ in columns)
    if recurring and usual <= recurring:
        return None if usual == count or (usual and all_names and 2 * recurring < count) else False
    if usual == count:
        return True
    if not usual and any(cell.lower() in _SAYINGS for cell, _ in columns):
        return None
    if all_names:
        distinct = len({cell for cell, _ in columns}) == count
        telling = 2 * usual >= count or 2 * len(unlike) > count or (usual and unlike)
        return True if distinct and (telling or any(len(below) >= _ENOUGH_ROWS for below in unlike)) else None
    if 2 * usual > count or (usual and 2 * len(unlike) >= count):
        return True
    # Long names, such as the questions of a survey, stand out from their columns. Data does not.
    blends_in = all(is_name(cell) or _blends_in(cell, below) for cell, below in columns)
    return False if blends_in and not usual and not unlike else None


def is_usual(cell: str) -> bool:
    """Whether a name ends in a word that many tables use, as "review_text", "Labels" and "sentence1" do."""
    words = [word.lower() for word in _WORD.findall(cell)]
    if not (words and is_name(cell) and cell.isascii()):
        return False
    # "Product name" is a name, and "great product" a review.
    return all(word in _USUAL or word.removesuffix("s") in _USUAL for word in (words if " " in cell else words[-1:]))


def _is_usual_name(first: str, below: Sequence[str]) -> bool:
    ending = " " + first.rpartition(" ")[2]
    alike = (is_usual(cell) or (" " in first and cell.endswith(ending)) for cell in below)
    return is_usual(first) and 2 * sum(alike) <= len(below)


def _is_unlike(name: str, below: Sequence[str]) -> bool:
    if name in below or len(below) < (_ENOUGH_ROWS if " " in name else 1):
        return False
    once = sum(count == 1 for count in Counter(below).values())
    is_categorical = len(below) >= 8 and 10 * once <= len(below)
    return is_categorical or 10 * sum(_resembles(name, cell) for cell in below) < len(below)


def _resembles(name: str, cell: str) -> bool:
    return (
        is_name(cell)
        and name[0].isupper() == cell[0].isupper()
        and ("_" in cell or "_" not in name)
        and any(map(str.isdigit, name)) == any(map(str.isdigit, cell))
        and cell.count(" ") < name.count(" ") + 2
        and len(cell) < (2 * len(name) + 6 if len(name) > 1 else 2)
    )


def _blends_in(first: str, below: Sequence[str]) -> bool:
    def kind(cell: str) -> tuple[bool, bool, bool]:
        return is_name(cell), is_value(cell), cell.endswith(("?", ":"))

    return 10 * sum(kind(cell) == kind(first) for cell in below) >= max(len(below), 1)
