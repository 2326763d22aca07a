"""States that digest decoded videos and sounds resume. The releases saved these, and served these samples next."""

import base64
import os
import re
import sys
import zlib

import numpy as np
import pytest

import feedline
from tests.sources.media.recordings import ffmpeg, write_wav

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")

PIPELINES = {
    "whole": "{source: {type: audio_folder, path: ROOT/sounds}, steps: [cache], features: time}",
    "pieces": "{source: {type: audio_folder, path: ROOT/sounds, duration: 0.1, channels: 1}, features: time}",
    "joined": "{source: {type: join, key: file, sources: [{type: audio_folder, path: ROOT/sounds/low}, "
    "{type: csv, path: ROOT/words.csv}]}, features: time, labels: word}",
    "frames": "{source: {type: video_folder, path: ROOT/videos/cat, frame_step: 2, short_side: 8}, features: frame}",
    "damaged": "{source: {type: video_folder, path: ROOT/videos, clip_length: 2, clip_stride: 3}, features: frame}",
    "mixed": "{source: {type: mix, sources: [{type: video_folder, path: ROOT/videos, clip_length: 2}, "
    "{type: video_folder, path: ROOT/videos, clip_length: 2, frame_step: 2}]}, limit: 20, features: frame}",
}
SAVED = {
    "whole": (
        9,
        {"content": "9a31ebd95def80f9444f8903", "labels": "e81b026165b590152086347c"},
        "2:0 5:0 8:0 6:0 4:0 7:0",
    ),
    "pieces": (
        27,
        {"content": "45ab992a70db538dfc1e5d58", "labels": "e81b026165b590152086347c"},
        "3:0 24:0.2 21:0.3 2:0.1 11:0 15:0.1 13:0.2 5:0.2 12:0.1 26:0.4 19:0.1 8:0 9:0.1 6:0 4:0.1 7:0.1 "
        "18:0 20:0.2 17:0.3 22:0 10:0.2 23:0.1 14:0 25:0.3",
    ),
    "joined": (
        6,
        {
            "content": "096ce3d909d4c41c5bb44916",
            "labels": "cf3ba001f1d4aee2c5966dcc",
            "names": "79e2a38d342de1e127198254",
            "selection": "6a8f73cd1eec3ef26ce086b3",
        },
        "2:0 5:0 4:0 0:0",
    ),
    "frames": (10, {"content": "e8517b52870c8e36127d99e5"}, "2:4 5:10 8:2 9:4 6:12 4:8 7:0 0:0"),
    "damaged": (
        10,
        {"content": "7e96dd9007f06957323550f3", "labels": "20b3fbb0ba6f193b7cd5f8c0"},
        "2:6 5:3 8:3 9:6 4:0 7:0 0:0",
    ),
    "mixed": (
        20,
        {
            "content": "e2103bfc013de253c9c1f432",
            "labels": "2487bb027f30a1f49875ed05",
            "selection": "736d13012ad3aa8a2ebcf4b1",
        },
        "3:6 2:4 11:4 15:8 13:0 5:0 12:6 19:4 9:0 6:2 4:10 7:4 18:0 0:0 10:2 14:4",
    ),
}
"""The number of samples, the order, and the id and time or frame of each good sample that came next."""
EARLY = {"whole": "aa8892e268b516e3adf6ab07", "frames": "23d4fb65230a134f745f5fd0"}
PACK_OF_B = (
    "samples/d55fbb24012eaa4fe8362b3b/054f0ea701584fe57df26d38362168d0.pack",
    "eNqdUmtMU2cYfqQ6iDAUNUIw1uMZuqGlwGBQK5M5dwGDKZKFsZ2W0ehp6WxL7QUZXd0oKJO4gZBduIgbyAY4ulgNuwTDApvbNBv6w0xlJqA4mUHd"
    "NJlEF9+dAwcp/Fr25vvyPt/7fN97ec4Zw6T97S3sEf23wg6RtiwAr339efjtR3W/LmoiUlN6MXAT43z01t0v4Lu2PxMfFGwl3AdpFnc31if4xgg0"
    "WIaKYxn4vInC6fc67Khantp/Gh8Tcegr2blh81l0AHezadnQNQ96q7eYbVe0fwG+Z9BBpAUlNf8AulqZ49fSgUMo238y+zhe6qxI202hH8TK3yH1"
    "5Uy8SWsuxod4KeZ7dpGdVrcwkS9SWNZcGe7lZ71SpEXN0gPtLC7gCmbZnq5T26ZwrOyj4PPXvS1j/1GLioTOyE+IIqh1EPDjlnZhyacW+Ovuqsim"
    "JwyDXpXXlRRv6iN6hFoyRRXkZ3oFRX7bh33taREHD+M0Dalx1Fjg8hKOCTMHU9ydUQ+OlK5zvTEW14/Y0VK0/EOJoKwvb6ygLk30CSM1dmBXec+O"
    "ATxda35uL8V/vSXIQqt+firtG4JPpmyn8C/ClO+RvCFKqaOc2s2PhdLy0Ch3IaqXVB9X4hecJywVpAiS5myoF+2n9PgTVQv+rxYUSaV+LBGmYGCo"
    "4zDYM8zeKsghjOD+xnnN5WXMoUsUTSNVyHIvfLTXRwz96MJbzU8m9PTDR2RDQ3amtZSeGAW+iriNzns1ogo7XaPrzyL4ZB4uEa0BMftJRafMqndT"
    "rzcdgcnpy+/Dy12VcVZK7ctdXUM4HPZ4G224uQnO8eRziVEltL47WZlPG8vWWXNpj+PtlBg0Mk1+BS5iZBzzMQDUvL+yDXNnaHEhfX70s8OztWCm"
    "zjc6sudpwj+bk6e56rltUaWsLDwjm/VfLb6WcS5Dwg9qMw5Oxaf0bB3KncgfNmdmvLx77R+ijwqaGX9tRf2Horetat2VLL3JK6/0utli3u4wFVlZ"
    "NZOoYFhDkd3iEDDHcazJojfyrBB0maxOlQCSFIxBb3bwOgXDsQa73jLBCmRKsgASAlmnaZI0mIv0s2idcIF1mIxWvdNl58VabqmUmpmuOZlezUzX"
    "mUiplrxHwUy/4h52yKkUjLCSdAFQF5CNe9gtJ16Z4KS8XECvEukR6e28jbdu563bTLwojNvjMWrkd0IkXWlvzIIY6eOplg1c/hepoq5r",
)


def write(root, *names, seen_as=None):
    """Two files are damaged. No encoder makes the others, so they are the same everywhere."""
    noise = np.arange(1 << 14) ** 2 % 251
    for number in range(6):
        write_wav(root / f"sounds/low/{number}.wav", noise[number : 1500 + 400 * number] * 50)
    write_wav(root / "sounds/high/stereo.wav", noise[:4000].reshape(-1, 2) * 99)
    write_wav(root / "sounds/high/many.wav", noise[:8000].reshape(-1, 8) * 31337, width=3)
    (root / "sounds/high/cut.wav").write_bytes((root / "sounds/low/5.wav").read_bytes()[:-2000])
    (root / "words.csv").write_text("file,word\n" + "".join(f"{n}.wav,{'ab'[n % 2]}\n" for n in reversed(range(6))))
    if {"frames", "damaged", "mixed"} & {*names}:
        write_videos(root / "videos", noise.astype(np.uint8))
    for path in root.rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    lines = (f"  {name}: {PIPELINES[name].replace('ROOT', str(seen_as or root))}\n" for name in names)
    (root / "pipelines.yaml").write_text("pipelines:\n" + "".join(lines))
    return root / "pipelines.yaml"


def write_videos(folder, noise):
    for name, count in ("cat/a", 13), ("cat/b", 6), ("dog/b", 9):
        frames = (b"FRAME\n" + noise[start:][: 16 * 24].tobytes() for start in range(count, 2 * count))
        (path := folder / f"{name}.y4m").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"YUV4MPEG2 W16 H16 F10:1 Ip C420jpeg\n" + b"".join(frames))
    ffmpeg("-i", path, "-c:v", "mjpeg", damaged := folder / "dog/a.mov")
    parts = damaged.read_bytes().split(b"\xff\xda")  # Each frame's pixels begin so.
    damaged.write_bytes(b"\xff\xda".join([*parts[:5], bytes(20) + parts[5][20:], *parts[6:]]))


def state_of(name, **changes):
    count, order, _ = SAVED[name]
    settings = {"version": 1, "content": "", "seed": "5", "shuffle": True, "epoch": 0, "position": 2}
    return {"num_samples": count, "order": order, **settings, **changes}


def rest_of(stream):
    return " ".join(f"{b.ids[row]}:{b.features[row]:g}" for b in stream for row in np.flatnonzero(b.valid))


def resume(client, name, state):
    return client.stream(name, batch_size=2, epochs=1, state=state)


@pytest.mark.parametrize("names", [("whole", "pieces"), pytest.param(tuple(PIPELINES)[2:], marks=pytest.mark.heavy)])
def test_states_resume_with_the_same_samples_without_the_releases_cache(serve, tmp_path, names):
    client = serve(write(tmp_path, *names), threads=1)
    for name in names:
        stream = resume(client, name, state_of(name))
        assert rest_of(stream) == SAVED[name][2]
        # Where the ids are today's too, the next state is an ordinary one.
        assert ("recordings" in stream.state_dict()["order"]) == (name not in ("damaged", "mixed"))
    assert tuple(client.pipelines()) == names


@pytest.mark.heavy
def test_a_run_over_a_damaged_video_keeps_the_releases_ids(serve, tmp_path):
    client, (count, _, rest) = serve(write(tmp_path, "damaged"), threads=1), SAVED["damaged"]
    assert client.pipelines()["damaged"].num_samples == count + 2
    first = {key: value for key, value in state_of("damaged").items() if key != "content"}
    later = resume(client, None, first).state_dict()
    assert rest_of(resume(client, None, later)) == rest
    assert client.keys("damaged", [6, 7]) == ["dog/a.mov:0", "dog/b.y4m:0"]
    assert len(client.labels("damaged")) == count

    other = serve(tmp_path / "pipelines.yaml", threads=1, cache_dir=tmp_path / "other")
    loader = pytest.importorskip("feedline.torch").DataLoader(other, "damaged", batch_size=2)
    loader.load_state_dict(later)
    assert [str(int(frame)) for frames, _ in loader for frame in frames] == re.findall(r":(\d+)", rest)
    assert sum(len(frames) for frames, _ in loader) == count - 1


@pytest.mark.parametrize(
    ("name", "file"),
    [("whole", "sounds/low/3.wav"), pytest.param("damaged", "videos/cat/a.y4m", marks=pytest.mark.heavy)],
)
def test_states_are_refused_if_one_byte_has_changed(serve, tmp_path, name, file):
    pipelines = write(tmp_path, name)
    change_a_byte(tmp_path / file)
    with pytest.raises(feedline.StateMismatchError, match="content"):
        resume(serve(pipelines, threads=1), name, state_of(name))


def change_a_byte(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 0x40
    path.write_bytes(data)
    os.utime(path, (1e9, 1e9))


@pytest.fixture
def fixed_path(tmp_path, monkeypatch):
    """A cache's keys hold absolute paths, so the test's folder needs the name that it had under the release."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    monkeypatch.chdir(tmp_path)
    return "/proc/self/cwd"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["whole", "frames"])
def test_states_from_a_fill_resume_while_the_files_have_their_times(serve, tmp_path, fixed_path, name):
    state = state_of(name, num_samples=None, order={"inputs or code": EARLY[name]}, shuffle=False)
    client = serve(pipelines := write(tmp_path, name, seen_as=fixed_path), threads=1)
    assert [number for batch in resume(client, name, state) for number in batch.ids] == [*range(2, SAVED[name][0])]
    for file in ("sounds/low/0.wav", "videos/cat/a.y4m")[: 1 + (name == "frames")]:
        os.utime(tmp_path / file)
    with pytest.raises(feedline.StateMismatchError, match="inputs or code"):
        resume(serve(pipelines, threads=1), name, state)


@pytest.mark.heavy
def test_a_file_in_the_releases_cache_is_not_decoded_again(serve, tmp_path, fixed_path):
    pipelines = write(tmp_path, "frames", seen_as=fixed_path)
    (pack := tmp_path / "cache" / PACK_OF_B[0]).parent.mkdir(parents=True)
    pack.write_bytes(zlib.decompress(base64.b64decode(PACK_OF_B[1])))
    change_a_byte(tmp_path / "videos/cat/b.y4m")  # The release, too, went by its size and time.
    client = serve(pipelines, threads=1, cache_dir=tmp_path / "cache")
    assert rest_of(resume(client, "frames", state_of("frames"))) == SAVED["frames"][2]


@pytest.mark.heavy
def test_pipelines_that_no_release_had_refuse_its_states(serve, tmp_path):
    pipelines = write(tmp_path, "frames")
    pipelines.write_text(pipelines.read_text().replace("frame_step: 2", "fps: 5"))
    with pytest.raises(feedline.StateMismatchError, match="recordings"):
        resume(serve(pipelines, threads=1), "frames", state_of("frames"))
