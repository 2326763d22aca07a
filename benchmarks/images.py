"""The train recipe on photos: Feedline in each of its ways, beside the other loaders from JPEGs."""

from typing import Any

from benchmarks import photos
from benchmarks.contest import contest
from benchmarks.crops import draw_crops
from benchmarks.race import Loader
from benchmarks.served import WAYS
from benchmarks.setting import Setting
from feedline_server.host.machine import usable_cores

PEERS = ("tf", "tf-antialiased", "tf-service", "torch", "dali", "grain", "turbo")


def run(setting: Setting) -> dict[str, Any]:
    crops = draw_crops(setting.photos, setting.seconds)

    def apart(module: str, function: str) -> Loader:
        return Loader(f"benchmarks.peers.{module}", function, (crops, usable_cores()), str(setting.peers_python))

    peers = [
        ("tf.data, not antialiased", Loader("benchmarks.peers.tf_data", "batches", (crops, False))),
        ("tf.data, antialiased", Loader("benchmarks.peers.tf_data", "batches", (crops, True))),
        ("tf.data service, not antialiased", Loader("benchmarks.peers.tf_data", "service_batches", (crops,))),
        ("PyTorch DataLoader, antialiased", apart("data_loader", "torchvision_batches")),
        ("DALI on the CPU, not antialiased", apart("dali", "batches")),
        ("Grain with OpenCV, not antialiased", apart("grain_opencv", "batches")),
        ("TurboLoader, not antialiased", turbo_loader(setting, "batches")),
    ]
    return contest(setting, setting.photos, WAYS, dict(zip(PEERS, peers, strict=True)))


def turbo_loader(setting: Setting, function: str) -> Loader:
    arguments = [*map(str, photos.jpegs(setting.photos))], setting.scratch, usable_cores()
    return Loader("benchmarks.peers.turbo_loader", function, arguments, str(setting.peers_python))
