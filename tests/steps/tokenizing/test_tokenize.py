"""The `tokenize` step on texts, and its cache."""

import json
import random

import numpy as np
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline_server.engine.warmer import fill_now
from feedline_server.pipelines.opening import PipelineSettings, open_catalog
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.steps.tokenizing import tokenizer as loading
from feedline_server.steps.tokenizing import work
from feedline_server.storage.watch import retrying
from tests.folders import save
from tests.sources.records.shards import write_tar
from tests.tokenizing import EOS, PROSE, documents, small_tokenizer, tokenizer_file, write_jsonl, write_tokenizer

WORDS = " ".join(PROSE).split(" ")
_random = random.Random(0)
TEXTS = [" ".join(_random.choices(WORDS, k=count)) for count in [0, 1, 3000, *_random.choices(range(200), k=60)]]


def ids(text):
    return small_tokenizer().encode(text).ids


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(work, "_MOST_DOCUMENTS", 8)


@pytest.fixture
def tokenizer(tmp_path):
    return tokenizer_file(tmp_path / "model")


@pytest.fixture
def corpus(tmp_path):
    rows = [{"text": text, "answer": TEXTS[-number] + ".", "url": "x"} for number, text in enumerate(TEXTS)]
    return fs.Jsonl(write_jsonl(tmp_path / "corpus/b.jsonl", rows).parent)


def test_documents_have_the_librarys_tokens_and_only_those_are_served(serve, corpus, tokenizer, small_blocks):
    client = serve(fs.Pipeline(corpus, [fs.Tokenize(tokenizer, eos=EOS)]))
    assert documents(client) == [([*ids(text), 0],) * 2 for text in TEXTS]
    assert not {"text", "url", "labels"} & client.peek().features.keys()


def test_a_prompt_has_no_loss(serve, corpus, tokenizer, small_blocks):
    client = serve(fs.Pipeline(corpus, [fs.Tokenize(tokenizer, prompt="text", field="answer", eos=EOS)]))
    pairs = [(ids(text), [*ids(TEXTS[-number] + "."), 0]) for number, text in enumerate(TEXTS)]
    assert documents(client) == [(prompt + answer, [-100] * len(prompt) + answer) for prompt, answer in pairs]


def test_any_ranges_of_documents_are_read(serve, corpus, tokenizer, small_blocks):
    pipelines = {"train": fs.Pipeline(corpus, [fs.Tokenize(tokenizer, prompt="text", field="answer")], limit=40)}
    whole = documents(serve(pipelines))
    with open_catalog(pipelines, PipelineSettings()) as catalog:
        fill_now(catalog, "train", lambda fill: fill.run(lambda: None))
        tokens = catalog.pipelines["train"].reader.tokens
    rng = np.random.default_rng(0)
    chosen = rng.integers(0, 40, 300)
    offsets, ends = np.sort(rng.integers(0, tokens.lengths[chosen] + 1, (2, 300)), axis=0)
    run = tokens.read(chosen, offsets, ends - offsets, retrying)
    ranges = [*zip(chosen, offsets, ends, strict=True)]
    assert run.ids.tolist() == [token for n, start, end in ranges for token in whole[n][0][start:end]]
    assert run.has_loss.tolist() == [label >= 0 for n, start, end in ranges for label in whole[n][1][start:end]]


def test_the_tokenizers_own_rules_apply_but_not_its_saved_padding_truncation_or_dropout(serve, tmp_path):
    library = small_tokenizer()
    library.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 0)])
    library.enable_padding(length=500), library.enable_truncation(4)
    library.model.dropout = 0.5
    path, rows = write_tokenizer(tmp_path, library), fs.Rows([{"text": PROSE[0], "question": "The dog"}])
    plain, prompted = fs.Tokenize(path, eos=EOS), fs.Tokenize(path, prompt="question", eos="<|im_end|>")
    client = serve({"plain": fs.Pipeline(rows, [plain]), "prompted": fs.Pipeline(rows, [prompted])})
    assert documents(client, "plain") == [([1, *ids(PROSE[0]), 0],) * 2]
    prompt, answer = [1, *ids("The dog")], [*ids(PROSE[0]), 0, 2]
    assert documents(client, "prompted") == [(prompt + answer, [-100] * len(prompt) + answer)]


def test_a_missing_answer_is_a_bad_sample(serve, tokenizer, tmp_path):
    rows = [{"question": "a", "text": None}, {"question": "a"}, {"question": "", "text": "The dog"}]
    source = fs.Jsonl(write_jsonl(tmp_path / "a.jsonl", rows))
    client = serve(fs.Pipeline(source, [fs.Tokenize(tokenizer, prompt="question", eos=EOS)]))
    with pytest.warns(feedline.BadSampleWarning, match="missing or empty"):
        assert documents(client) == [([*ids("The dog"), 0],) * 2]


def test_a_library_with_another_interface_is_refused(serve, tokenizer, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(fs.PipelineError, match="pip install 'tokenizers<1'"):
        serve(fs.Pipeline(fs.Rows([{"text": "a"}]), [fs.Tokenize(tokenizer)]))


def test_text_that_spells_a_special_token_stays_text(serve, tokenizer, tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "▁a</s>")]
    unigram = Tokenizer(models.Unigram(pieces, 0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    unigram.add_special_tokens(["<unk>", "</s>"])
    step = fs.Tokenize(write_tokenizer(tmp_path / "t5", unigram), eos="</s>")
    bpe = fs.Pipeline(fs.Rows([{"text": f"a {EOS}"}]), [fs.Tokenize(tokenizer)])
    client = serve({"bpe": bpe, "unigram": fs.Pipeline(fs.Rows([{"text": "a</s>"}]), [step])})
    assert small_tokenizer().decode(documents(client, "bpe")[0][0], skip_special_tokens=True) == f"a {EOS}"
    assert documents(client, "unigram")[0][0] == [2, 3, 4, 5, 6, 7, 1]


@pytest.mark.parametrize("model", [models.WordLevel, models.WordPiece])
def test_a_word_that_spells_a_special_token_is_unknown(serve, tmp_path, model):
    library = Tokenizer(model({"<unk>": 0, "</s>": 1, "a": 2}, unk_token="<unk>"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(["<unk>", "</s>"])
    step = fs.Tokenize(write_tokenizer(tmp_path, library), eos="</s>")
    assert documents(serve(fs.Pipeline(fs.Rows([{"text": "a </s> b a"}]), [step])))[0][0] == [2, 0, 0, 2, 1]


@pytest.mark.parametrize(("size", "width"), [(65_536, 2), (65_537, 4)])
def test_a_token_takes_two_bytes_where_the_vocabulary_allows(serve, tmp_path, size, width):
    library = Tokenizer(models.WordLevel({"first": 0, "last": size - 1}, "first"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (tmp_path / "t.json").write_text(library.to_str())
    pipeline = fs.Pipeline(fs.Rows([{"text": "first last " * 50_000}]), [fs.Tokenize(tmp_path / "t.json")])
    assert documents(serve(pipeline, cache_dir=tmp_path / "cache"))[0][0] == [0, size - 1] * 50_000
    assert width < sum(pack.stat().st_size for pack in tmp_path.glob("cache/samples/*/*.pack")) / 100_000 < width * 1.05


def test_a_class_label_and_pictures_are_served_beside_the_tokens(serve, tokenizer, tmp_path):
    jpeg = save(tmp_path / "a.jpg").read_bytes()
    tar = write_tar(tmp_path / "a.tar", {"0.jpg": jpeg, "0.txt": b"The dog", "0.cls": b"3", "0.json": b"{}"})
    steps = [fs.RandomResizedCrop(4), fs.Tokenize(tokenizer, field="txt")]
    features, labels = serve(fs.Pipeline(fs.WebDataset(tar), steps)).peek()
    assert (features["image"].shape, features["input_ids"].tolist()) == ((1, 4, 4, 3), [ids("The dog")])
    assert (labels.tolist(), {"txt", "json", "labels"} & features.keys()) == ([3], set())


def test_code_may_make_the_text_and_filter_the_tokens(serve, tokenizer):
    rows = fs.Rows([{"name": name, "label": number} for number, name in enumerate(["dog", "fox " * 9, "user"])])
    steps = [
        fs.NumpyMap(lambda record: {"text": f"The {record['name']}", "label": record["label"] + 1}),
        fs.Tokenize(tokenizer),
        fs.Filter(lambda record: len(record["input_ids"]) < 5),
    ]
    batch = serve(fs.Pipeline(rows, steps, shuffle=False), threads=1).peek()
    assert (batch.features["input_ids"].tolist(), batch.labels.tolist()) == ([ids("The dog"), ids("The user")], [1, 3])


def test_the_items_of_a_request_are_tokenized(serve, tokenizer):
    client = serve(fs.Pipeline(fs.OnRequest(), [fs.Tokenize(tokenizer, eos=EOS)]))
    (batch,) = client.load("train", [[{"text": PROSE[1]}]])
    assert batch.features["input_ids"].tolist() == [[*ids(PROSE[1]), 0]]


def test_a_bad_document_is_a_bad_sample(serve, tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "The dog"}\n{"text": \n{"text": "A fox"}\n')
    rows = fs.Rows([{"text": b"The dog"}, {"text": b"\xff"}, {"text": b"A fox"}])
    sources = {"jsonl": fs.Jsonl(tmp_path / "a.jsonl"), "bytes": rows}
    client = serve({name: fs.Pipeline(source, [fs.Tokenize(tokenizer, eos=EOS)]) for name, source in sources.items()})
    for name, cause in [("jsonl", "line 2"), ("bytes", "not UTF-8")]:
        with pytest.warns(feedline.BadSampleWarning, match=cause):
            assert [tokens for tokens, _ in documents(client, name)] == [[*ids("The dog"), 0], [*ids("A fox"), 0]]


def test_only_new_and_lost_blocks_are_tokenized_and_a_restart_reads_no_text(
    serve, corpus, tokenizer, tmp_path, small_blocks, monkeypatch
):
    (file := tmp_path / "pipelines.yaml").write_text(
        "pipelines: {train: {source: {type: jsonl, path: corpus}, steps: [{tokenize: model}]}}"
    )

    def warm():
        result = CliRunner().invoke(main, ["warm", str(file), "--json", "--cache-dir", str(tmp_path / "cache")])
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["pipelines"]["train"]["computed_inputs"]

    assert (warm(), warm()) == (8, 0)
    write_jsonl(tmp_path / "corpus/a.jsonl", [{"text": "The dog"}] * 3)
    assert warm() == 1
    min(tmp_path.glob("cache/samples/*/*.pack")).unlink()
    assert warm() == 1
    monkeypatch.delattr(TableReader, "_text")
    served = documents(serve(file, cache_dir=tmp_path / "cache"))
    assert [tokens for tokens, _ in served] == [*map(ids, ["The dog"] * 3 + TEXTS)]


def test_damaged_tokens_are_made_again(serve, corpus, tokenizer, tmp_path, small_blocks):
    client = serve(
        fs.Pipeline(corpus, [fs.Tokenize(tokenizer, prompt="text", field="answer")]), cache_dir=tmp_path / "cache"
    )
    before = documents(client)
    for pack in tmp_path.glob("cache/samples/*/*.pack"):
        with pack.open("r+b") as file:
            file.seek(60), file.write(b"\xff\xff")
    assert documents(client) == before


def test_the_tokenizers_content_counts_and_not_its_place_or_layout(serve, corpus, tokenizer, tmp_path):
    (tmp_path / "pretty.json").write_text(small_tokenizer().to_str(pretty=True), encoding="utf-8")
    first = serve(fs.Pipeline(corpus, [fs.Tokenize(tokenizer, eos=EOS)]))
    state = next(first.stream("train", batch_size=2)).state
    moved = serve(fs.Pipeline(corpus, [fs.Tokenize(tmp_path / "pretty.json", eos=EOS)]))
    assert moved.pipelines()["train"].output_fingerprint == first.pipelines()["train"].output_fingerprint

    (changed := small_tokenizer()).add_tokens(["lazy dog"])
    other = serve(fs.Pipeline(corpus, [fs.Tokenize(write_tokenizer(tokenizer.parent, changed), eos=EOS)]))
    assert [tokens for tokens, _ in documents(other)] == [[*changed.encode(text).ids, 0] for text in TEXTS]
    with pytest.raises(feedline.StateMismatchError, match="tokenizer"):
        next(other.stream("train", batch_size=2, state=state))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "txt"}, 'field: unknown field "txt"; did you mean "text"'),
        ({"field": "n"}, '"n" is int64.*not one text'),
        ({"eos": "<|endoftext>"}, r'eos: unknown token .*did you mean "<\|endoftext\|>"'),
        ({"tokenizer": "absent.json"}, "absent.json: there is no file or folder at"),
        ({"tokenizer": "./absent"}, r"there is no file or folder at \S*absent$"),  # The Hub is not asked for it.
        ({"prompt": "Q: {other}"}, "must be the name of a field. To fill in a template, put a NumpyMap"),
        ({"tokenizer": "model/tokenizer_config.json"}, "there is no tokenizer of the `tokenizers` library"),
        ({"tokenizer": "cut.json"}, "is not JSON"),
        ({"tokenizer": "odd.json"}, "cannot be loaded"),
        ({"tokenizer": "spiece.model"}, "is not UTF-8 text. Name the model's tokenizer.json"),
        ({"prompt": "text", "field": "other"}, 'there is a field "labels" already'),
    ],
)
def test_mistakes_are_explained(serve, tokenizer, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.json").write_bytes(b'{"model": ')
    (tmp_path / "odd.json").write_bytes(b'{"model": {"type": "Odd"}}')
    (tmp_path / "spiece.model").write_bytes(b"\n\x0e\xff\xfe")
    rows = fs.Rows([{"text": "a", "other": "b", "n": 1, "labels": 2}])
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(rows, [fs.Tokenize(**{"tokenizer": tokenizer, **options})]))


@pytest.mark.parametrize(
    ("options", "more", "rest", "message"),
    [
        ({"max_length": 8}, [], {}, 'unknown option "max_length"; put a step such as `truncate: 512`'),
        ({}, [], {"batch_size": 8}, r"each trainer chooses that, as in `client.stream\(batch_size="),
        ({}, [], {"group_by": "length"}, "write `shuffle: {group_by: length}`"),
        ({"field": "body"}, [], {}, "For conversations, write `messages: ask`"),
        ({"prompt": "ask", "field": "reply"}, [], {}, "Join each prompt and its answer in one list"),
        ({"messages": "ask", "chat_template": "{{ messages }}"}, [], {}, "Save this template in a file"),
        ({}, [{"pack": 8}], {"fields": {"input_ids": {"pad_to": 16}}}, "packed rows have one length"),
        ({}, [{"pack": 8}], {"fields": {"labels": {"pad_to": 4}}}, "packed rows have one length"),
    ],
)
def test_habits_from_other_libraries_are_explained(serve, tokenizer, tmp_path, options, more, rest, message):
    turns = [{"role": "user", "content": "a"}]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "a dog", "ask": turns, "reply": turns}])
    steps = [{"tokenize": {"tokenizer": str(tokenizer), **options}}, *more]
    pipeline = {"source": {"type": "jsonl", "path": str(path)}, "steps": steps, **rest}
    (file := tmp_path / "pipelines.yaml").write_text(json.dumps({"pipelines": {"train": pipeline}}))
    with pytest.raises((fs.PipelineError, feedline.UnavailableError), match=message):
        serve(file).peek()


def test_a_text_beyond_the_limit_is_refused_by_name_unless_its_words_are_within_it(serve, tokenizer, monkeypatch):
    monkeypatch.setattr(loading, "MOST_CHARACTERS", 100)
    assert documents(serve(fs.Pipeline(fs.Rows([{"text": "dog " * 99}]), [fs.Tokenize(tokenizer)])))
    with pytest.raises(feedline.FeedlineError, match=r":1': the text is too long.* at most 100 characters"):
        documents(serve(fs.Pipeline(fs.Rows([{"text": "a"}, {"text": "dog" * 99}]), [fs.Tokenize(tokenizer)])))
