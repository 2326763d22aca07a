"""Real tokenizers and a real chat template, by their names on the Hub, against `tokenizers` and `transformers`."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import feedline_server as fs
from tests.requirements import shared_data
from tests.tokenizing import EOS, documents, write_jsonl

pytestmark = pytest.mark.heavy
GPT2, CHAT_MODEL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# It runs in a process of its own, as every framework does. AutoTokenizer would replace the rules in SmolLM2's
# tokenizer.json by GPT-2's, which cut two spaces before a digit differently.
EXPECTED_CHATS = f"""
import json, sys
from transformers import PreTrainedTokenizerFast

chats = [json.loads(line)["messages"] for line in open(sys.argv[1])]
template = PreTrainedTokenizerFast.from_pretrained("{CHAT_MODEL}").chat_template
turn = "{{{{'<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>' + '\\n'}}}}"
tagged = template.replace(turn, (
    "{{% if message['role'] == 'assistant' %}}{{{{'<|im_start|>assistant\\n'}}}}"
    "{{% generation %}}{{{{message['content'] + '<|im_end|>\\n'}}}}{{% endgeneration %}}"
    "{{% else %}}" + turn + "{{% endif %}}"
))
assert tagged != template
found = {{"tagged": tagged}}
for name in ("{GPT2}", "{CHAT_MODEL}"):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    ids = tokenizer.apply_chat_template(chats, chat_template=template)["input_ids"]
    masks = tokenizer.apply_chat_template(chats, chat_template=tagged, return_assistant_tokens_mask=True)
    found[name] = [ids, masks["assistant_masks"]]
json.dump(found, open(sys.argv[2], "w"))
"""


@pytest.fixture(scope="module")
def problems():
    path = shared_data("text/gsm8k/test.jsonl")
    return path, [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("model", [GPT2, CHAT_MODEL, "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_tokens_equal_those_of_tokenizers(serve, problems, model):
    path, rows = problems
    library = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    library.no_padding(), library.no_truncation()
    client = serve(fs.Pipeline(fs.Jsonl(path), [fs.Tokenize(model, field="answer")]))
    assert [ids for ids, _ in documents(client, batch_size=256)] == [library.encode(row["answer"]).ids for row in rows]


def test_a_question_is_the_prompt_of_its_answer(serve, problems):
    path, rows = problems
    library = Tokenizer.from_file(file := hf_hub_download(GPT2, "tokenizer.json"))
    client = serve(fs.Pipeline(fs.Jsonl(path), [fs.Tokenize(file, prompt="question", field="answer", eos=EOS)]))
    pairs = [(library.encode(row["question"]).ids, [*library.encode(row["answer"]).ids, 50256]) for row in rows]
    assert documents(client, batch_size=256) == [(asked + said, [-100] * len(asked) + said) for asked, said in pairs]


def test_chats_equal_those_of_apply_chat_template(serve, problems, tmp_path):
    turns = [
        [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in problems[1]
    ]
    system = [{"role": "system", "content": "Solve it."}]
    chats = [system * (n % 2) + [m for turn in turns[n : n + 1 + n % 3] for m in turn] for n in range(0, len(turns), 5)]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    subprocess.run([sys.executable, "-c", EXPECTED_CHATS, path, tmp_path / "expected.json"], check=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    (tagged := tmp_path / "tagged.jinja").write_text(expected["tagged"])

    cases = [(CHAT_MODEL, None), (CHAT_MODEL, tagged), (GPT2, CHAT_MODEL)]
    for model, template in cases:
        step = fs.Tokenize(model, messages="messages", chat_template=template)
        rows, (ids, masks) = documents(serve(fs.Pipeline(fs.Jsonl(path), [step])), batch_size=256), expected[model]
        assert [own for own, _ in rows] == ids
        assert [[int(label >= 0) for label in labels] for _, labels in rows] == masks
