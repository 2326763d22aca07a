"""Small videos and sounds, made and judged by the ffmpeg and ffprobe programs."""

import subprocess
import wave

import numpy as np

from tests.requirements import program

PATTERN = "testsrc2=size=96x64:rate=10:duration="
_RECORDED = {}


def ffmpeg(*arguments):
    command = [program("ffmpeg"), "-v", "error", "-nostdin", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def record(path, options="", source=PATTERN + "1"):
    """A recording that has been made before is copied, since starting ffmpeg takes longer than most tests."""
    if (key := (path.suffix, options, source)) not in _RECORDED:
        record_together(path.parent, {path.name: options}, source)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_RECORDED[key])
    return str(path)


def record_together(folder, files, source=PATTERN + "1"):
    """Makes files, given by name with their options, in one run of ffmpeg, and remembers them for `record`."""
    folder.mkdir(parents=True, exist_ok=True)
    outputs = [word for name, options in files.items() for word in (*options.split(), folder / name)]
    ffmpeg("-f", "lavfi", "-i", source, *outputs)
    for name, options in files.items():
        _RECORDED[(folder / name).suffix, options, source] = (folder / name).read_bytes()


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
