"""States that digest decoded samples still resume. The release cd47049 saved these, and served these samples next."""

import pytest

import feedline
import feedline_server as fs
from tests.sources.media.recordings import PATTERN, record

PIPELINES = """
pipelines:
  frames:
    source: {type: video_folder, path: videos, frame_step: 3, short_side: 32}
    features: frame
  clips:
    source: {type: video_folder, path: videos, clip_length: 4, frame_step: 2, clip_stride: 3}
    features: frame
  limited:
    source: {type: video_folder, path: videos, clip_length: 2}
    limit: 9
    features: frame
  mixed:
    source:
      type: mix
      sources:
        - {type: video_folder, path: videos, clip_length: 2}
        - {type: video_folder, path: videos, clip_length: 2, clip_stride: 5}
    features: frame
"""
RELEASED = {
    "frames": (
        {
            "version": 1,
            "num_samples": 14,
            "order": {"content": "cf2c3ba09866bc17af7d5c9c", "labels": "20b3fbb0ba6f193b7cd5f8c0"},
            "content": "",
            "seed": "5",
            "shuffle": True,
            "epoch": 0,
            "position": 3,
        },
        [(11, 15, 1), (5, 3, 0), (12, 18, 1), (8, 6, 1), (9, 9, 1)],
    ),
    "clips": (
        {
            "version": 1,
            "num_samples": 9,
            "order": {"content": "4eef34096e696bd6a4a14cbb", "labels": "20b3fbb0ba6f193b7cd5f8c0"},
            "content": "",
            "seed": "5",
            "shuffle": True,
            "epoch": 0,
            "position": 3,
        },
        [(5, 6, 1), (6, 9, 1), (4, 3, 1), (7, 12, 1), (0, 0, 0)],
    ),
    "limited": (
        {
            "version": 1,
            "num_samples": 9,
            "order": {
                "content": "8dc5ef5c2e1dca79aa0b5611",
                "labels": "20b3fbb0ba6f193b7cd5f8c0",
                "selection": "fbc14501124663c3b2debebd",
            },
            "content": "",
            "seed": "5",
            "shuffle": True,
            "epoch": 0,
            "position": 3,
        },
        [(5, 6, 1), (8, 16, 1), (6, 8, 1), (4, 4, 1), (7, 10, 1)],
    ),
    "mixed": (
        {
            "version": 1,
            "num_samples": 26,
            "order": {"content": "f478c2203d84dc5037649ff6", "labels": "2487bb027f30a1f49875ed05"},
            "content": "",
            "seed": "5",
            "shuffle": True,
            "epoch": 0,
            "position": 3,
        },
        [(24, 15, 1), (21, 0, 1), (2, 4, 0), (11, 8, 1), (15, 16, 1)],
    ),
}


def write(root):
    """One video is too short for the longest clips, and one is cut short."""
    record(root / "videos/cat/a.mp4")
    record(root / "videos/cat/short.mkv", "", PATTERN + "0.5")
    record(root / "videos/dog/b.mp4", "", PATTERN + "2")
    (root / "videos/dog/cut.mp4").write_bytes((root / "videos/dog/b.mp4").read_bytes()[:-100])
    (root / "pipelines.yaml").write_text(PIPELINES)
    return root / "pipelines.yaml"


def rest_of(client, name, state):
    batches = client.stream(name, batch_size=4, state=state)
    return [row for each in batches for row in zip(*(c.tolist() for c in (each.ids, *each)), strict=True)]


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_released_states_resume_with_the_same_samples(serve, tmp_path):
    client = serve(write(tmp_path), threads=1)
    for name, (state, rest) in RELEASED.items():
        assert rest_of(client, name, state)[: len(rest)] == rest
        assert "content" not in client.stream(name, batch_size=4, state=state).state_dict()["order"]


@pytest.mark.heavy
def test_released_states_fit_no_other_samples(serve, tmp_path):
    write(tmp_path)
    state, clips = RELEASED["clips"][0], {"clip_length": 4, "frame_step": 2, "clip_stride": 3}
    others = {
        "longer": fs.VideoFolder(tmp_path / "videos", **clips | {"clip_stride": 2}),
        "renumbered": fs.VideoFolder(tmp_path / "videos", **clips, classes=["dog", "cat"], classes_from="renumbered"),
        "timed": fs.VideoFolder(tmp_path / "videos", **clips, fps=10),
    }
    client = serve({name: fs.Pipeline(source, features="frame") for name, source in others.items()}, threads=1)
    for name, cause in ("longer", "saved for"), ("renumbered", "labels"), ("timed", "clips"):
        with pytest.raises(feedline.StateMismatchError, match=cause):
            client.stream(name, batch_size=4, state=state)
