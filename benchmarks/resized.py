"""The train recipe on pixels that were decoded once and stored at 256 × 256, beside TurboLoader's decoded file."""

from typing import Any

from benchmarks.contest import contest
from benchmarks.images import turbo_loader
from benchmarks.setting import Setting


def run(setting: Setting) -> dict[str, Any]:
    peers = {"turbo": ("TurboLoader's decoded file, not antialiased", turbo_loader(setting, "decoded_batches"))}
    return contest(setting, setting.photos, ["resized"], peers)
