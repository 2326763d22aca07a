"""What the start-up summary says about text files."""

from feedline_server.sources.tabular.chunks import DataFile


class Notes:
    """Says each thing once, however many files it holds for."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, None]] = {}
        self.corrected: set[str] = set()
        """Why the rows differ from those of release 0.1.0, whose states and caches must then not be used."""

    def add(self, note: str, file: DataFile, corrected: str | None = None) -> None:
        if corrected:
            self.corrected.add(corrected)
        self._files.setdefault(note, {})[file.name] = None

    def lines(self) -> list[str]:
        return [
            f"{next(iter(names))}{f' and {len(names) - 1} more' if len(names) > 1 else ''}: {note}"
            for note, names in self._files.items()
        ]
