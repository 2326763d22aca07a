"""Small videos and sounds, made and judged by the ffmpeg and ffprobe programs."""

import subprocess
import wave

import numpy as np

from tests.requirements import program

PATTERN = "testsrc2=size=96x64:rate=10:duration="


def ffmpeg(*arguments):
    command = [program("ffmpeg"), "-v", "error", "-nostdin", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def record(path, options="", source=PATTERN + "1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    ffmpeg("-f", "lavfi", "-i", source, *options.split(), path)
    return str(path)


def probe(path, entries, *options):
    command = [program("ffprobe"), "-v", "error", "-select_streams", "V:0", *options, "-show_entries", entries]
    return subprocess.check_output([*command, "-of", "default=nw=1:nk=1", path], text=True).split()


def count_frames(path):
    return int(probe(path, "stream=nb_read_frames", "-count_frames")[0])


def write_wav(path, values, rate=8000, width=2):
    """`values` are whole numbers, with a column for each channel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.asarray(values, "<i4").reshape(len(values), -1)
    with wave.open(str(path), "wb") as file:
        file.setparams((values.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(np.ascontiguousarray(values)[..., None].view(np.uint8)[..., :width].tobytes())
    return str(path)
