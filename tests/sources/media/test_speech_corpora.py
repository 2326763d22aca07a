"""Small copies of the layouts in which speech is published, served as the guide says."""

import re
from pathlib import Path

import numpy as np
import pytest

import feedline_server as fs
from tests.sources.media.recordings import write_wav

GUIDE = (Path(__file__).parents[3] / "docs/guides/media.md").read_text().partition("### LJSpeech")[2]
TEXTS = ['"lower-case" was invented', '"It began, he said', 'and it ended."', '"Yes."']


@pytest.fixture
def corpora(tmp_path):
    """A sound's length is 100 more than the number of its text. All are WAV, whatever their names say."""
    names = "LJSpeech-1.1/wavs/LJ-{}.wav", "cv-corpus/en/clips/cv_{}.mp3", "LibriSpeech/train-a/1/2/1-2-{}.flac"
    for name in (*names, names[2].replace("train-a", "dev-clean")):
        for number in range(len(TEXTS) + (name == names[1])):
            write_wav(tmp_path / name.format(number), np.zeros(100 + number), 16000)
    tables = {"LJSpeech-1.1/metadata.csv": ("", "LJ-{0}|{1}|{1}\n")}
    tables["cv-corpus/en/train.tsv"] = "path\tsentence\tage\n", "cv_{}.mp3\t{}\t\n"
    tables |= {f"LibriSpeech/{split}/1/2/1-2.trans.txt": ("", "1-2-{} {}\n") for split in ("train-a", "dev-clean")}
    for name, (header, row) in tables.items():
        (tmp_path / name).write_text(header + "".join(row.format(*each) for each in enumerate(TEXTS)))
    return tmp_path


@pytest.mark.heavy
@pytest.mark.parametrize(("language", "suffix"), [("yml", "yaml"), ("python", "py")])
def test_the_guides_pipelines_pair_each_sound_with_its_text(serve, corpora, language, suffix):
    (path := corpora / f"speech.{suffix}").write_text(re.findall(rf"```{language}\n(.*?)```", GUIDE, re.S)[0])
    client = serve(path, threads=1)
    assert len(client.pipelines()) == 2
    for name in client.pipelines():
        batch = client.peek(name)
        assert (batch.features["text"].tolist(), batch.lengths["audio"].tolist()) == (TEXTS, [100, 101, 102, 103])


@pytest.mark.heavy
def test_what_a_new_user_tries_first_leads_to_the_right_pipeline(serve, corpora, caplog):
    serve(voice := corpora / "cv-corpus/en")
    assert "only its tables are served, and not its sound files" in caplog.text
    joined = fs.Join([fs.AudioFolder(voice / "clips"), fs.Csv(voice / "train.tsv")], key="path")
    with pytest.raises(fs.PipelineError, match="make it the source, with the step `decode_audio`"):
        serve(fs.Pipeline(joined))
    table = fs.Csv(corpora / "LJSpeech-1.1/metadata.csv", quote="", header=False)
    with pytest.raises(fs.PipelineError, match="lack their extension, `join`"):
        serve(fs.Pipeline(table, [fs.DecodeAudio("c0", root=corpora / "LJSpeech-1.1/wavs")]))
