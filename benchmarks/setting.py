"""What the parts of the full benchmark share: the user's choices, and a record of the machine."""

import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from feedline_server.host.machine import usable_cores

_PACKAGES = r"feedline|grpcio|numpy|pillow|tensorflow|torch|torchvision|nvidia-dali.*|grain|opencv.*|py-spy|turboloader"
_LIST = (
    "import importlib.metadata as m, json; print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
)


@dataclass(frozen=True)
class Setting:
    photos: Path
    scratch: Path
    peers: Path
    """The peers' virtual environment."""
    rounds: int
    seconds: float
    loaders: tuple[str, ...]
    """All, if empty."""
    transports: tuple[str, ...]
    shared_cache: int
    """In MiB."""

    @property
    def peers_python(self) -> Path:
        return self.peers / "bin" / "python"

    def chosen(self, loaders: Iterable[str]) -> list[str]:
        return [name for name in loaders if name in self.loaders or not self.loaders]

    def record(self) -> dict[str, Any]:
        commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True, text=True).stdout
        hardware = {
            "processor": _processor(),
            "cores": usable_cores(),
            "memory": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.machine()}",
        }
        versions = {
            "commit": commit.strip(),
            "python": platform.python_version(),
            "feedline_environment": _versions(Path(sys.executable)),
            "peers_environment": _versions(self.peers_python),
        }
        return {"rounds": self.rounds, "seconds": self.seconds, "hardware": hardware, "versions": versions}


def _versions(python: Path) -> dict[str, str]:
    installed = json.loads(subprocess.check_output([python, "-c", _LIST])) if python.exists() else {}
    return {name: version for name, version in sorted(installed.items()) if re.fullmatch(_PACKAGES, name)}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
