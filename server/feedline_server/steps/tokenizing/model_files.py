"""Finds and reads the files that describe a model's tokenizer, on a disk, in a bucket or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Annotated, Any

import pydantic

from feedline_server.core import git_lfs
from feedline_server.core.errors import PipelineError
from feedline_server.sources.context import Context
from feedline_server.storage import Location, Place, place_of
from feedline_server.storage.paths import exists, is_file, is_folder

TOKENIZER, SETTINGS, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
MODEL, TEMPLATE, TEMPLATE_IN_JSON = "config.json", "chat_template.jinja", "chat_template.json"
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".json", ".jinja", ".jinja2", ".j2", ".txt", ".model", ".tiktoken")
_MOST_BYTES = 256 << 20


class _DottedPath(PosixPath):
    """A path that was written as `./name`. A plain one forgets the dot, and would pass for a model's name."""


def _keep_dot(value: object, validate: Callable[[object], Place]) -> Place:
    place = validate(value)
    return _DottedPath(str(place)) if isinstance(value, _DottedPath) or str(value).startswith("./") else place


ModelLocation = Annotated[Location, pydantic.WrapValidator(_keep_dot)]


@dataclass(frozen=True)
class ModelFiles:
    """What an option names: a model's folder, or one file."""

    given: str
    """The option and its value, for messages."""
    folder: Place | None
    """The folder with the files that `transformers` saves. A file of another name has none."""
    file: Place | None = None

    @classmethod
    def find(cls, option: str, location: Location, context: Context) -> "ModelFiles":
        given, place = f"tokenize: {option}: {location}", context.resolve(location)
        if is_folder(place):
            return cls(given, place)
        if exists(place):
            return cls(given, place.parent if place.name == TOKENIZER else None, place)
        name = str(place_of(location))
        if (
            isinstance(location, _DottedPath)
            or not _MODEL_NAME.fullmatch(name)
            or name.lower().endswith(_FILE_SUFFIXES)
        ):
            raise PipelineError(f"{given}: there is no file or folder at {place}")
        return cls(given, _download(name, f"{given}: there is no file or folder at {place}"))

    def text(self, name: str | None = None) -> str | None:
        """Returns the text of a file in the folder, or None if there is none. By default it is the file itself."""
        path = self.file if name is None else self.folder and self.folder / name
        if path is None or not exists(path):
            return None
        if not is_file(path):
            raise PipelineError(f"{self.given}: {path} is not a file")
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise PipelineError(f"{self.given}: {path.name} is larger than the limit of {_MOST_BYTES >> 20} MiB")
        if git_lfs.is_pointer(data):
            raise PipelineError(f"{self.given}: {path.name}: {git_lfs.IS_A_POINTER}")
        try:
            return data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            advice = f"Name the model's {TOKENIZER}, which `save_pretrained` of transformers writes"
            raise PipelineError(f"{self.given}: {path.name} is not UTF-8 text. {advice}") from None

    def json(self, name: str | None = None) -> dict[str, Any]:
        """Returns the object in a file, which is empty if there is no such file."""
        if (text := self.text(name)) is None:
            return {}
        shown = name or "the file"
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise PipelineError(f"{self.given}: {shown} is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise PipelineError(f"{self.given}: {shown} holds no JSON object")
        return value

    def chat_template(self) -> str | None:
        """Returns the model's default template, from any of the places where `transformers` has kept it."""
        if (text := self.text(TEMPLATE)) is not None:
            return text
        if self.folder is None and self.file is not None and not self.file.name.lower().endswith(".json"):
            return self.text()
        for name in (SETTINGS, TEMPLATE_IN_JSON) if self.folder else (None,):
            found = self.json(name).get("chat_template")
            if isinstance(found, list):
                named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
                found = next(named, {}).get("template")
            if isinstance(found, str):
                return found
        return None


def _download(name: str, fault: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    files = [TOKENIZER, SETTINGS, SPECIAL_TOKENS, MODEL, TEMPLATE, TEMPLATE_IN_JSON]
    try:
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=NoBar))
    except Exception as error:  # The library passes on the errors of whichever HTTP client it uses.
        cause = " ".join(str(error).split())
        raise PipelineError(f"{fault}, and the Hugging Face Hub gives no such model: {cause}") from None
