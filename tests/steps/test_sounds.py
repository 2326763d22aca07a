"""Sounds from folders, tars and tables, decoded and cropped by a server."""

import ctypes
import io
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import feedline
import feedline_server as fs
from feedline_server.sources.media import sounds as media_sounds
from feedline_server.sources.media.sounds import DecodeSome
from feedline_server.steps.stages import sounds
from tests.sources.media.recordings import record, write_wav
from tests.storage.buckets import upload
from tests.tokenizing import tokenizer_file

LENGTHS = [900, 150, 4000, 1_100_000, 2500, 700]  # The reader leaves the longest file to the decoder.
CROP, LONG_CROP = fs.RandomAudioCrop(200), fs.RandomAudioCrop(3000)
BY_LENGTH = {"group_by": "length", "group_size": 2}


def values_of(number):
    return np.random.default_rng(number).integers(-(2**15), 2**15, LENGTHS[number])


def spoken(record):
    return {"audio": record["audio"], "name": record["text"].upper()}


def is_wanted(record):
    return record["text"] != "word 1"


def silences(count):
    yield {"audio": np.zeros(count, np.float32)}
    yield {"audio": np.zeros(2 * count, np.float32)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("speech"), range(len(LENGTHS))
    files = [Path(write_wav(root / f"sounds/{n}.wav", values_of(n))).read_bytes() for n in numbers]
    (root / "text.csv").write_text("path,text\n" + "".join(f"sounds/{n}.wav,word {n}\n" for n in reversed(numbers)))
    (root / "stems.csv").write_text("id,text\n" + "".join(f"{n}.wav,word {n}\n" for n in reversed(numbers)))
    pq.write_table(pa.table({"audio": files, "text": [f"word {n}" for n in numbers]}), root / "rows.parquet")
    with tarfile.open(root / "shard.tar", "w") as tar:
        for number, file in enumerate(files):
            for suffix, content in (("wav", file), ("txt", b"word %d" % number)):
                (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return root


@pytest.fixture(scope="module")
def client(root):
    folder, table = fs.AudioFolder(root / "sounds"), fs.Parquet(root / "rows.parquet")
    joined = fs.Join([folder, fs.Csv(root / "stems.csv")], key="id")
    kinds = {
        "folder": (joined, [], "audio", "text"),
        "tar": (fs.WebDataset(root / "shard.tar"), [fs.DecodeAudio("wav")], "wav", "txt"),
        "table": (table, [fs.DecodeAudio()], "audio", "text"),
        "names": (fs.Csv(root / "text.csv"), [fs.DecodeAudio("path")], "path", "text"),
    }
    pipelines = {}
    for kind, (source, steps, sound, text) in kinds.items():
        served = {"audio": sound, "text": text}
        pipelines[kind] = fs.Pipeline(source, steps, features=served)
        pipelines[f"{kind}_cropped"] = fs.Pipeline(source, [*steps, CROP], features=served)
        pipelines[f"{kind}_grouped"] = fs.Pipeline(source, [*steps, LONG_CROP], features=served, shuffle=BY_LENGTH)
    timed, pair = ["audio", "time"], fs.Zip([folder, fs.AudioFolder(root / "sounds", prefix="clean_")])
    pipelines |= {
        "timed": fs.Pipeline(folder, [CROP], features=timed),
        "cached": fs.Pipeline(folder, [fs.Cache(), CROP], features=timed),
        "pieces": fs.Pipeline(fs.AudioFolder(root / "sounds", duration=50), [CROP], features=timed),
        "pair": fs.Pipeline(pair, [CROP], features="audio", labels="clean_audio"),
        "padded": fs.Pipeline(folder, [CROP], fields={"audio": {"pad_to": 200}}),
        "stereo": fs.Pipeline(table, [fs.DecodeAudio(sample_rate=16000, channels=2), CROP], features="audio"),
        "mapped": fs.Pipeline(joined, [fs.Filter(is_wanted), fs.NumpyMap(spoken), CROP]),
        "mixed": fs.Pipeline(fs.Mix([folder, fs.Generated([120], silences)], keep="audio"), [CROP]),
        "tokenized": fs.Pipeline(joined, [fs.Tokenize(tokenizer_file(root)), CROP], labels="input_ids"),
        "tokenized_table": fs.Pipeline(
            table, [fs.DecodeAudio(), fs.Tokenize(tokenizer_file(root)), CROP], features="audio", labels="input_ids"
        ),
        "sent": fs.Pipeline(fs.OnRequest(), [fs.DecodeAudio(sample_rate=8000)], features="audio"),
        "encoded": fs.Pipeline(table),
    }
    with fs.serve(pipelines, threads=1, cache_dir=root / "cache") as server, feedline.connect(server.target) as client:
        client.server = server
        yield client


def epoch(client, name, **settings):
    (batch,) = client.stream(name, batch_size=64, **{"shuffle": True} | settings)
    return batch


def waveforms_in(batch, name="audio"):
    column = batch.features[name] if isinstance(batch.features, dict) else batch.features
    assert not any(row[length:].any() for row, length in zip(column, batch.lengths[name], strict=True))
    return [row[:length] * 32768 for row, length in zip(column, batch.lengths[name], strict=True)]


def start_of(crop, values):
    (start,) = [n for n in np.flatnonzero(values == crop[0]) if np.array_equal(values[n : n + len(crop)], crop)]
    return start


@pytest.mark.parametrize("kind", ["folder", "tar", "table", "names"])
def test_each_sound_arrives_exactly_with_its_transcript(client, kind):
    batch = epoch(client, kind)
    numbers = [int(text.removeprefix("word ")) for text in batch.features["text"]]
    assert sorted(numbers) == [*range(len(LENGTHS))]
    for number, values in zip(numbers, waveforms_in(batch), strict=True):
        assert np.array_equal(values, values_of(number))


@pytest.mark.parametrize("kind", ["folder", "tar", "table", "names"])
def test_a_crop_is_keyed_and_a_shorter_sound_stays_whole(client, kind):
    def starts(**settings):
        batch = epoch(client, f"{kind}_cropped", shuffle=False, **settings)
        numbers = [int(text[-1]) for text in batch.features["text"]]
        assert batch.lengths["audio"].tolist() == [min(LENGTHS[number], 200) for number in numbers]
        return np.array([*map(start_of, waveforms_in(batch), map(values_of, numbers))])

    assert (starts() == starts()).all()
    assert (starts() != starts(seed=1)).sum() == (starts() != starts(first_epoch=1)).sum() == len(LENGTHS) - 1


@pytest.mark.parametrize("kind", ["folder", "tar", "table", "names"])
def test_sounds_are_grouped_by_their_lengths_after_the_crop(client, kind):
    lengths = sorted(sorted(batch.lengths["audio"]) for batch in client.stream(f"{kind}_grouped", batch_size=2))
    assert lengths == [[150, 700], [900, 2500], [3000, 3000]]


@pytest.mark.parametrize("name", ["tokenized", "tokenized_table"])
def test_transcripts_are_tokenized_beside_their_sounds(client, root, name):
    batch, tokenizer = epoch(client, name), tokenizers.Tokenizer.from_file(str(tokenizer_file(root)))
    texts = [
        tokenizer.decode(row[:length]) for row, length in zip(batch.labels, batch.lengths["input_ids"], strict=True)
    ]
    assert texts == [f"word {number}" for number in batch.ids]
    assert len([*map(start_of, waveforms_in(batch), map(values_of, batch.ids))]) == len(LENGTHS)


def test_time_says_where_a_crop_begins_with_or_without_a_cache(client):
    plain, cached, pieces = (epoch(client, name) for name in ("timed", "cached", "pieces"))
    assert np.array_equal(plain.features["audio"], cached.features["audio"])
    assert (len(pieces.ids), pieces.features["time"].max() >= 100) == (len(LENGTHS) + 2, True)
    for name, batch in {"timed": plain, "cached": cached, "pieces": pieces}.items():
        numbers = [int(key[0]) for key in client.keys(name, batch.ids)]
        starts = [*map(start_of, waveforms_in(batch), map(values_of, numbers))]
        assert (batch.features["time"] * 8000).round().tolist() == starts


def test_the_sounds_of_a_sample_get_one_window(client):
    assert np.array_equal(*epoch(client, "pair"))
    with pytest.raises(feedline.InvalidRequestError, match="differ from epoch to epoch"):
        client.labels("pair")


def test_a_crop_goes_with_other_steps_and_sources(client):
    assert client.pipelines()["padded"].features.shape == (200,)
    assert epoch(client, "stereo").features.shape == (len(LENGTHS), 200, 2)
    mapped = epoch(client, "mapped")
    assert (mapped.features["audio"].shape, "WORD 1" in mapped.features["name"]) == ((len(LENGTHS) - 1, 200), False)
    mixed = epoch(client, "mixed")
    assert mixed.lengths["audio"][mixed.ids.argsort()].tolist() == [200, 150, 200, 200, 200, 200, 120, 200]
    assert [row.any() for row in mixed.features] == (mixed.ids < len(LENGTHS)).tolist()


def test_the_summary_names_the_rate_and_sounds_that_stay_encoded(client):
    assert '"wav" has 8,000 Hz' in client.server.summary
    assert "`decode_audio: audio`" in client.server.summary


def test_nothing_of_the_sounds_is_cached_unasked(serve, root, tmp_path):
    source = fs.AudioFolder(root / "sounds", duration=10)
    assert len(epoch(serve(fs.Pipeline(source), threads=1, cache_dir=tmp_path), "train").ids) == len(LENGTHS) + 13
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 2 * sum(LENGTHS) / 100


@pytest.mark.heavy
def test_a_crop_of_a_long_sound_in_a_bucket_is_exact(serve, root):
    source = fs.AudioFolder(upload(root / "sounds"))
    batch = epoch(serve(fs.Pipeline(source, [CROP], features=["audio", "time"]), threads=1), "train")
    starts = [*map(start_of, waveforms_in(batch), map(values_of, batch.ids))]
    assert (len(starts), (batch.features["time"] * 8000).round().tolist()) == (len(LENGTHS), starts)


def test_a_trainer_may_send_sounds(client, root):
    (batch,) = client.load("sent", [[{"audio": (root / f"sounds/{number}.wav").read_bytes()} for number in (2, 0)]])
    assert [*map(list, waveforms_in(batch))] == [list(values_of(2)), list(values_of(0))]


def other_rounding(rate):
    return "that of another processor"


@pytest.mark.heavy
def test_servers_that_round_otherwise_share_no_stream_of_resampled_or_lossy_sounds(serve, tmp_path, monkeypatch):
    plain, lossy = tmp_path / "plain", tmp_path / "lossy"
    rows = fs.Rows([{"audio": Path(write_wav(plain / "a.wav", range(500))).read_bytes()}])
    record(lossy / "a.ogg", "", "sine=duration=0.1")
    alike = {
        "plain": fs.Pipeline(fs.AudioFolder(plain, sample_rate=8000)),
        "cells": fs.Pipeline(rows, [fs.DecodeAudio()]),
        "cached": fs.Pipeline(fs.AudioFolder(lossy), [fs.Cache()]),
    }
    unlike = {
        "lossy": fs.Pipeline(fs.AudioFolder(lossy, prefix="my_")),
        "resampled": fs.Pipeline(fs.AudioFolder(plain, sample_rate=16000, duration=0.01)),
        "resampled_cells": fs.Pipeline(rows, [fs.DecodeAudio(sample_rate=16000)]),
    }

    def infos():
        client = serve(alike | unlike, threads=1)
        for name in "cached", "resampled":  # These have no fingerprint until their caches are full.
            epoch(client, name)
        return client.pipelines()

    ours = infos()
    monkeypatch.setattr(media_sounds, "digest_of_rounding", other_rounding)
    for name, theirs in infos().items():
        assert (theirs.output_fingerprint == ours[name].output_fingerprint) == (name in alike)
        assert theirs.order_fingerprint == ours[name].order_fingerprint


class FaultyDecoder(DecodeSome):
    def __call__(self, item):
        if item[0].content.endswith(b"crash!"):
            ctypes.string_at(0)
        if item[0].content.endswith(b"hang!!"):
            time.sleep(1000)
        return super().__call__(item)


@pytest.mark.heavy
def test_a_crash_a_hang_or_damage_costs_one_sample(serve, root, tmp_path, monkeypatch):
    monkeypatch.setattr(sounds, "DecodeSome", FaultyDecoder)
    good = (root / "sounds/0.wav").read_bytes()
    cells = [good, good + b"crash!", good, good + b"hang!!", good[:-9], None, b"text", good]
    pq.write_table(pa.table({"audio": cells}), tmp_path / "rows.parquet")
    client = serve(fs.Pipeline(fs.Parquet(tmp_path), [fs.DecodeAudio()]), threads=1, code_timeout=2)
    with pytest.warns(feedline.BadSampleWarning):
        batch = epoch(client, "train", shuffle=False)
    assert batch.ids.tolist() == [0, 2, 7]
    assert [error.reason for error in batch.errors] == ["failed", "failed", "truncated", "empty", "corrupt"]
    assert all(np.array_equal(values, values_of(0)) for values in waveforms_in(batch))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([CROP], "no field is a sound. Begin with `decode_audio`"),
        ([fs.RandomAudioCrop(5, fields="text")], '"text" is .*, which is no waveform'),
        ([fs.DecodeAudio("n")], "should hold the bytes or the name of one sound file"),
        ([fs.DecodeAudio("text")], 'decode_audio: none of the files under "text" exists.*`root:`'),
        ([fs.DecodeAudio("junk")], "none of the sounds that were tried can be read"),
        ([fs.DecodeAudio()], r"has 8,000 Hz and .* has 16,000 Hz.*decode_audio: \{field: audio, sample_rate: 8000\}"),
        ([fs.DecodeAudio(sample_rate=8000), fs.DecodeAudio()], "decoded already"),
        ([fs.DecodeAudio(sample_rate=8000), CROP, fs.Cache()], "cannot come after random_audio_crop"),
    ],
)
@pytest.mark.heavy
def test_mistakes_are_explained(serve, tmp_path, steps, message):
    files = [Path(write_wav(tmp_path / "a.wav", [1] * 50, rate)).read_bytes() for rate in (8000, 16000)]
    rows = fs.Rows([{"audio": file, "text": "a word", "n": 1, "junk": b"junk"} for file in files])
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(rows, steps), threads=1)


def test_a_crop_in_seconds_is_refused():
    with pytest.raises(ValueError, match="2 s at 16 kHz are 32000"):
        fs.RandomAudioCrop(2.0)
