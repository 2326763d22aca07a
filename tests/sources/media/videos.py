"""Reads videos through the real index and workers without a server, and decodes them plainly for comparison."""

import functools
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from feedline_server.cache.fill import UnfilledError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Slice
from feedline_server.host.progress import silent
from feedline_server.kernels.loading import load_kernel
from feedline_server.sources.context import Context, OpeningSettings, SharedState
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.frames import chroma_site_of, orientation_of, render_frame
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.media.video_index import VideoIndex, VideoStream
from feedline_server.sources.media.video_scan import index_video
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.steps.stages.geometry import Geometry
from feedline_server.steps.stages.pictures import decoder_for
from feedline_server.storage.paths import state_of
from feedline_server.storage.watch import retrying
from feedline_server.user_code.isolation import Isolation

shared_isolation = functools.cache(Isolation)  # A worker takes longer to start than all these videos take to decode.


def context_in(folder, isolation=None):
    shared = SharedState(folder, isolation=isolation or shared_isolation())
    return Context(OpeningSettings(folder / ".cache"), shared, silent)


def open_videos(folder, **options):
    source, context = VideoFolder(folder, **options), context_in(folder)
    try:
        return source.open(context)
    except UnfilledError as unfilled:
        unfilled.fill.run(lambda: None)
    return source.open(context)


def decoded(reader, ids=None, epoch=0, kernel=None):
    """A slice whose main field is `pixels`."""
    ids, name = np.arange(len(reader)) if ids is None else np.asarray(ids), reader.main_field
    reader.read(samples := Slice(ids, RandomKeys(0, epoch, ids)), list(reader.schema), retrying)
    picture = decoder_for(name, reader.schema[name], FieldOptions(), load_kernel(kernel), scaled=False)
    DecodeStage([picture], [], uniform=True)(samples)
    samples.pixels = samples.fields[name]
    return samples


def images(path, **options):
    """All frames of the only video in its folder."""
    samples = decoded(open_videos(Path(path).parent, **options))
    assert not samples.bad
    return samples.pixels


def index_of(path):
    return VideoIndex.unpack(index_video(MediaFile(str(path), state_of(Path(path)), Path(path).name))["index"])


def from_the_start(path):
    """What PyAV's own demuxer and decoder give, with Feedline's conversion of colours."""
    frames = []
    with av.open(str(path)) as container:
        for packet in container.demux(video=0):
            with suppress(av.InvalidDataError):
                frames += packet.decode() if packet.size or packet.dts is None else []
    first = frames[0]
    looks = first.height, first.width, orientation_of(first), chroma_site_of(first)
    stream = VideoStream("", "", {}, {}, False, "", *looks)
    out = np.empty((len(frames), *stream.upright_size, 3), np.uint8)
    for frame, pixels in zip(frames, out, strict=True):
        render_frame(frame, stream, Geometry(np.array([stream.upright_size])).passes().astype(np.int32), pixels)
    return out
