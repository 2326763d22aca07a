"""The train recipe on 12-megapixel mosaics of the photos, with each loader's own scaled decode."""

from typing import Any

from benchmarks.contest import contest
from benchmarks.crops import draw_crops
from benchmarks.mosaics import ABOUT, write_mosaics
from benchmarks.race import Loader
from benchmarks.setting import Setting
from feedline_server.host.machine import usable_cores


def run(setting: Setting) -> dict[str, Any]:
    print(ABOUT, flush=True)
    folder = write_mosaics(setting.photos, setting.scratch / "mosaics")
    crops = draw_crops(folder, setting.seconds).reduced()

    def apart(module: str, function: str) -> Loader:
        return Loader(f"benchmarks.peers.{module}", function, (crops, usable_cores()), str(setting.peers_python))

    peers = {
        "tf": ("tf.data with ratio, not antialiased", Loader("benchmarks.peers.tf_data", "batches", (crops, False))),
        "torch": ("DataLoader with draft, antialiased", apart("data_loader", "draft_batches")),
        "grain": ("Grain with OpenCV, not antialiased", apart("grain_opencv", "batches")),
    }
    return contest(setting, folder, ("cold", "indexed"), peers, scaled=True) | {"made": ABOUT}
