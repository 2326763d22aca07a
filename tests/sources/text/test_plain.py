"""The `text` source, how it is told from tables, and zstd."""

import gzip
import io
import re
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline_server as fs
from feedline_server.pipelines.loading.formats import format_of
from feedline_server.sources.text import plain
from feedline_server.storage.compression import zstd
from tests.folders import save
from tests.sources.text.serving import SEEDED, blocks_of, refusal, serve

STORY = 'Once, they say, there was a fox.\nIt ran, and ran.\n\n \n"Stop," said the dog; it didn\'t.\n'


@SEEDED
@given(st.lists(st.sampled_from(["", "", " \t", "é a", " b, c "]), max_size=12), st.sampled_from(["\n", "\r\n", "\r"]))
def test_samples_do_not_depend_on_line_ends_or_blocks(lines, end):
    text = "\n".join([*lines, "x", *lines])
    paragraphs = re.findall(r"^.*\S.*(?:\n.*\S.*)*", text, re.MULTILINE)
    expected = {"line": text.rstrip("\n").split("\n"), "paragraph": paragraphs, "file": [text.rstrip("\n")]}
    for by, samples in expected.items():
        with blocks_of(3 + len(lines)):
            assert serve(fs.Text, text.replace("\n", end), by=by).columns == {"text": samples}


def test_files_as_users_save_them_give_the_same_text():
    data = f"Ça va.\n{STORY}".encode()
    files = {
        "a.txt": data,
        "b.txt.gz": gzip.compress(data),
        "c.txt.zst": zstd.compress(data[:9]) + zstd.compress(data[9:]),
    }
    files |= {
        "d.TXT": data.decode().encode("utf-8-sig"),
        "e.txt": data.decode().encode("utf-16"),
        "f.txt": b"",
        "g.csv": data,
    }
    served = serve(fs.Text, files, by="file")
    assert served.columns == {"text": [data.decode().rstrip()] * 5}
    assert "f.txt: empty, and left out" in served.notes


def test_what_is_not_text_or_is_too_long_is_refused(monkeypatch):
    assert "line 2: there is a NUL byte" in refusal(fs.Text, b"a\nb\0", encoding="utf-8")
    monkeypatch.setattr(plain, "MAX_RECORD_BYTES", 20)
    assert "Set `by: paragraph`" in refusal(fs.Text, STORY, by="file")


def test_tables_and_tars_may_be_compressed_with_zstd():
    long_window = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    rows = long_window.compress(b'{"x": 1}\n{"x": 2}\n') + long_window.flush()
    assert serve(fs.Jsonl, {"a.jsonl.zst": rows, "b.json.zstd": rows}).columns == {"x": [1, 2, 1, 2]}
    assert serve(fs.Csv, {"a.csv.zst": zstd.compress(b"x,y\n1,2\n")}).columns == {"x": [1], "y": [2]}
    assert "a.jsonl.zst: this zstd file is damaged or cut short" in refusal(fs.Jsonl, {"a.jsonl.zst": rows[:-4]})
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("0.txt")).size = 2
        tar.addfile(member, io.BytesIO(b"hi"))
    assert serve(fs.WebDataset, {"a.tar.zst": zstd.compress(shard.getvalue())}).columns == {"key": ["0"], "txt": ["hi"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (STORY, fs.Text),
        ("Well, hello.\nYes, you.\nNo, me.\n", fs.Text),
        ("First Citizen:\nBefore we proceed any further,\nhear me speak,\nall of you,\n", fs.Text),
        ("\tIndented, as in a book.\n\tAnd again.\n", fs.Text),
        ("One line of 12 words, and no end", fs.Text),
        ("name,city\nAda,London\nAlan,Wilmslow\n", fs.Csv),
        ('question,answer\n"Well, why?","So, there.\nAnd more"\nWho?,Me\n', fs.Csv),
        ("ham\tSee you, then.\nspam\tWin now!\n", fs.Csv),
        ("name, age, city\nAda, 36, London\nAlan, 41, Wilmslow\n", fs.Csv),
        ("Results of May\n\nx y\n1 2.5\n3 4\n5 6\n", fs.Csv),
        ("1\n2\n3\n", fs.Csv),
    ],
)
def test_a_txt_file_is_prose_or_a_table(tmp_path, content, expected):
    (tmp_path / "a.txt").write_text(content)
    assert format_of(tmp_path / "a.txt") is format_of(tmp_path / "*.txt") is expected


def test_a_folder_is_text_only_if_it_holds_little_else(tmp_path):
    for name in ("a.txt", "b.txt", "c.bin"):
        (tmp_path / name).write_text(STORY)
    assert format_of(tmp_path) is fs.Text
    (tmp_path / "d.bin").write_text(STORY)
    with pytest.raises(fs.PipelineError, match="Found only other files"):
        format_of(tmp_path)
    save(tmp_path / "a.jpg")
    assert format_of(tmp_path) is fs.ImageFolder
