"""Lets a pipeline file in Python import the modules beside it anew."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from feedline_server.pipelines.loading import Pipelines
from feedline_server.user_code.libraries import is_library_module


class UserModules:
    """Made before the file first runs. What a program that embeds the server had imported by then is left alone."""

    def __init__(self, pipelines: Pipelines) -> None:
        path = Path(os.path.expanduser(pipelines)) if isinstance(pipelines, str | os.PathLike) else Path()
        self._folder = path.absolute().parent if path.suffix.lower() == ".py" else None
        self._earlier = sys.modules.copy()
        self._aside: dict[str, ModuleType] | None = None

    def set_aside(self) -> None:
        """Functions that are in use keep the modules that they have."""
        self._aside = self._remove()
        importlib.invalidate_caches()

    def put_back(self) -> None:
        if self._aside is not None:
            self._remove()
            sys.modules.update(self._aside)
            self._aside = None

    def keep_new(self) -> None:
        self._aside = None

    def _remove(self) -> dict[str, ModuleType]:
        later = {name: module for name, module in sys.modules.copy().items() if self._earlier.get(name) is not module}
        names = [name for name, module in later.items() if self._is_beside(module)]
        return {name: sys.modules.pop(name) for name in names}

    def _is_beside(self, module: object) -> bool:
        if self._folder is None or type(module) is not ModuleType:
            return False
        place = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), "")
        return Path(str(place)).is_relative_to(self._folder) and not is_library_module(module)
