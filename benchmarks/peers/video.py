"""torchcodec and decord under PyTorch's DataLoader, with a worker process for each core and one thread in each.

As their guides advise, they take a clip's frames in one call, and torchcodec seeks approximately, which spares it a
scan of the file. Clips stay `uint8`, in the order of axes that suits each.
"""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torchvision.transforms import v2

from benchmarks.recipe import CLIP_BATCH_SIZE, CLIP_LENGTH, FRAME_STEP, SIDE
from benchmarks.timing import Batches

_CROP, _FLIP = v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()
_SPAN = (CLIP_LENGTH - 1) * FRAME_STEP + 1


def _frames_of(count: int) -> list[int]:
    start = random.randrange(max(count - _SPAN, 0) + 1)
    return [min(frame, count - 1) for frame in range(start, start + _SPAN, FRAME_STEP)]


def _torchcodec(path: str, transforms: list[Any] | None = None) -> Any:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate", transforms=transforms)
    return decoder.get_frames_at(_frames_of(len(decoder))).data


@dataclass(frozen=True)
class _Clips:
    """All epochs are one dataset, so the workers never wait at an epoch's end."""

    peer: str
    paths: list[str]
    sizes: list[tuple[int, int]]

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, number: int) -> tuple[Any, int]:
        file = random.randrange(len(self.paths))
        return _FLIP(self._cropped(self.paths[file], file)), file % 4

    def _cropped(self, path: str, file: int) -> Any:
        if self.peer == "torchcodec":
            return _CROP(_torchcodec(path))
        if self.peer == "decord":
            from decord import VideoReader

            reader = VideoReader(path, num_threads=1)
            return _CROP(torch.from_numpy(reader.get_batch(_frames_of(len(reader))).asnumpy()).permute(0, 3, 1, 2))
        from torchcodec.transforms import RandomCrop, Resize

        window = _CROP.make_params([torch.empty(3, *self.sizes[file], device="meta")])
        return _torchcodec(path, [RandomCrop((window["height"], window["width"])), Resize((SIDE, SIDE))])


def clip_batches(peer: str, paths: list[str], cores: int) -> Batches:
    torch.set_num_threads(1)
    sizes = []
    if peer == "torchcodec-transforms":  # The crop must be drawn before the file is opened.
        from torchcodec.decoders import VideoDecoder

        headers = (VideoDecoder(path, seek_mode="approximate").metadata for path in paths)
        sizes = [(each.height, each.width) for each in headers]
    loader = torch.utils.data.DataLoader(
        _Clips(peer, paths, sizes), CLIP_BATCH_SIZE, num_workers=cores, prefetch_factor=2
    )
    for clips, _ in loader:
        yield len(clips)
