"""States that digest decoded sounds still resume. The release cd47049 saved these, and served these samples next."""

import numpy as np
import pytest

import feedline
from tests.sources.media.recordings import record, write_wav

PIPELINES = """
pipelines:
  whole:
    source: {type: audio_folder, path: sounds, sample_rate: 8000}
  cached:
    source: {type: audio_folder, path: sounds, sample_rate: 8000}
    steps: [cache]
  pieces:
    source: {type: audio_folder, path: sounds, sample_rate: 11025, duration: 0.4}
  split:
    source: {type: audio_folder, path: sounds/low, duration: 0.1}
    split: {parts: {train: 0.5, test: 0.5}, take: train}
  joined:
    source:
      type: join
      key: file
      sources: [{type: audio_folder, path: sounds/low}, {type: csv, path: words.csv}]
    features: audio
    labels: word
"""


def saved(count, **order):
    settings = {"version": 1, "content": "", "seed": "5", "shuffle": True, "epoch": 0, "position": 3}
    return {"num_samples": count, "order": order, **settings}


RELEASED = {
    "whole": (
        saved(13, content="9040836afcfddda20304b4f1", labels="a56d6d6ff6bf5feedf21e2d5"),
        [(11, 5400, 432.1), (5, 3000, 226.6), (12, 5800, 467.6), (8, 4200, 325.4), (9, 4600, 360.0)],
    ),
    "pieces": (
        saved(28, content="8b40f0ee919dca017d833b43", labels="a56d6d6ff6bf5feedf21e2d5"),
        [(24, 4410, 352.7), (21, 1930, 152.2), (2, 4410, 350.9), (11, 4410, 1403.2), (15, 276, 21.1)],
    ),
    "split": (
        saved(16, content="8b55221518c0613a37862fe2", selection="90ee4c23fcda5cd4b49fa549"),
        [(11, 800, 61.7), (15, 200, 15.3), (13, 800, 63.4), (5, 800, 60.6), (12, 800, 62.6)],
    ),
    "joined": (
        saved(
            8,
            content="3f0fd23eef2108dcc931fea3",
            labels="cf3ba001f1d4aee2c5966dcc",
            names="3cda977cf72ee27779808f50",
            selection="961c06865341f7b176e09db6",
        ),
        [(5, 5000, 394.7), (6, 5400, 432.1), (4, 4600, 360.0), (7, 5800, 467.6), (0, 3000, 226.6)],
    ),
}
RELEASED["cached"] = RELEASED["whole"]


def write(root):
    """One file is cut short."""
    for number in range(8):
        write_wav(root / f"sounds/low/{number}.wav", np.arange(3000 + 400 * number) % (100 + number) * 50)
    for number, name in enumerate(["a.flac", "b.mp3", "c.ogg", "d.m4a"]):
        record(root / "sounds/high" / name, "", f"sine=sample_rate=16000:duration=1.2,volume={number + 1}")
    (root / "sounds/high/cut.flac").write_bytes((root / "sounds/high/a.flac").read_bytes()[:-2000])
    (root / "words.csv").write_text("file,word\n" + "".join(f"{n}.wav,{'ab'[n % 2]}\n" for n in reversed(range(8))))
    (root / "pipelines.yaml").write_text(PIPELINES)
    return root / "pipelines.yaml"


def rest_of(client, name, state):
    """Each sample's id, length and loudness."""
    return [
        (int(number), int(length), float(np.abs(values).sum()))
        for batch in client.stream(name, batch_size=4, state=state)
        for number, length, values in zip(batch.ids, batch.lengths["audio"], batch.features, strict=True)
    ]


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_released_states_resume_with_the_same_samples_and_fit_no_others(serve, tmp_path):
    client = serve(write(tmp_path), threads=1)
    assert RELEASED.keys() == client.pipelines().keys()
    for name, (state, rest) in RELEASED.items():
        assert rest_of(client, name, state)[: len(rest)] == [pytest.approx(row, abs=0.9) for row in rest]
    first = saved(13, content="084e50c919e8da302e3503cc", labels="a56d6d6ff6bf5feedf21e2d5")  # From 91e0453.
    del first["content"]
    assert rest_of(client, "whole", first) == rest_of(client, "whole", RELEASED["whole"][0])
    with pytest.raises(feedline.StateMismatchError, match="saved for"):
        client.stream("pieces", batch_size=4, state=RELEASED["whole"][0])
