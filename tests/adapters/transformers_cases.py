"""`feedline.transformers`. Run by test_frameworks.py."""

import json
import re
import runpy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from click.testing import CliRunner
from transformers import BertConfig, BertForTokenClassification, ConvNextConfig, ConvNextForImageClassification

import feedline
from feedline.torch import DataLoader
from feedline.transformers import Trainer
from tests.adapters.expected import READABLE, batch_ids, joined
from tests.adapters.manual import run_section
from tests.adapters.torch_ranks import GUIDE, die, from_all, on_ranks, weights
from tests.requirements import ROOT
from tests.tokenizing import tokenizer_file, write_jsonl

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "num_labels": 3}


def arguments(folder, **options):
    sizes = {"per_device_train_batch_size": 10, "per_device_eval_batch_size": 10}
    quiet = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    return transformers.TrainingArguments(folder, **sizes | quiet | options)


def vision_model():
    torch.manual_seed(0)
    shape = {"num_stages": 2, "hidden_sizes": [4, 4], "depths": [1, 1], "layer_scale_init_value": 1.0}
    return ConvNextForImageClassification(ConvNextConfig(num_labels=3, drop_path_rate=0.5, **shape))


class Echo(torch.nn.Module):
    """Its logits are its inputs, and its loss is their mean, over all ranks if Trainer counts their labels."""

    def __init__(self):
        super().__init__()
        self.zero, self.trained = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, numbers, labels=None, num_items_in_batch=None, **_):
        if self.training:
            self.trained.append(numbers[:, 0].long().tolist())
        return {"loss": numbers.sum() / (num_items_in_batch or len(numbers)) + 0 * self.zero, "logits": numbers[:, 0]}


def test_training_follows_the_arguments_and_gives_each_sample_once_an_epoch(target, tmp_path):
    @on_ranks(target, joins_group=False)
    def _(client):
        train = DataLoader(client, "1000_rows", shuffle=True)
        args = arguments(tmp_path, per_device_train_batch_size=48, num_train_epochs=2, gradient_accumulation_steps=3)
        result = Trainer(model := Echo(), args, train_dataset=train).train()
        ranks = {"rank": dist.get_rank(), "world_size": 2}
        assert model.trained == batch_ids(client, "1000_rows", batch_size=48, shuffle=True, seed=42, epochs=2, **ranks)
        assert sorted(joined(joined(from_all(model.trained[:11])))) == list(range(1000))
        assert result.global_step == 8

        args = arguments(tmp_path, num_train_epochs=1, data_seed=7, dataloader_drop_last=True)
        Trainer(model := Echo(), args, train_dataset=DataLoader(client, "rows")).train()
        assert model.trained == batch_ids(client, batch_size=10, seed=7, remainder="drop", **ranks)


@pytest.mark.parametrize("world_size", [1, 2])
def test_evaluate_and_predict_see_each_readable_sample_once(target, tmp_path, world_size):
    @on_ranks(target, world_size)
    def _(client):
        def count(prediction):
            return {"rows": len(prediction.predictions), "distinct": len(np.unique(prediction.predictions, axis=0))}

        sets = {"uneven": DataLoader(client, "341_rows"), "shuffled": DataLoader(client, "rows")}
        metrics = Trainer(Echo(), arguments(tmp_path), eval_dataset=sets, compute_metrics=count).evaluate()
        assert (metrics["eval_uneven_rows"], metrics["eval_uneven_distinct"]) == (341, 341)
        assert (metrics["eval_uneven_loss"], metrics["eval_shuffled_loss"]) == pytest.approx((170, 11))
        trainer = Trainer(Echo(), arguments(tmp_path, per_device_eval_batch_size=1))
        assert trainer.predict(sets["shuffled"]).predictions.tolist() == list(range(23))
        # Gathered objects are lists of rows, which Trainer cannot concatenate with any loader.
        trainer = Trainer(Echo(), arguments(tmp_path, eval_use_gather_object=True, eval_do_concat_batches=False))
        assert joined(trainer.predict(sets["shuffled"]).predictions) == list(range(23))

        model, flawed = vision_model().eval(), DataLoader(client, "flawed")
        [(images, labels)] = DataLoader(client, "flawed", batch_size=100, rank=0, world_size=1)
        with torch.no_grad():
            expected = model(images, labels=labels)
        for batch_size in (10, 2):  # With 2, one batch has nothing readable.
            trainer = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=batch_size))
            output = trainer.predict(flawed)
            assert (trainer.sample_ids.tolist(), output.label_ids.tolist()) == (READABLE, labels.tolist())
            np.testing.assert_allclose(output.predictions, expected.logits, atol=1e-6)
            assert output.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-6)


def test_evaluating_within_an_epoch_is_exact_and_does_not_disturb_the_training(target, tmp_path):
    @on_ranks(target)
    def _(client):
        options = {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2, "max_steps": 5}
        train, validation = DataLoader(client, "rows"), DataLoader(client, "9_rows")
        args = arguments(tmp_path, per_device_train_batch_size=2, **options)
        trainer = Trainer(model := Echo(), args, train_dataset=train, eval_dataset=validation)
        trainer.train()
        ranks = {"rank": dist.get_rank(), "world_size": 2}
        assert model.trained == batch_ids(client, batch_size=2, seed=42, epochs=2, **ranks)[:10]
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert (len(losses) >= 2, losses) == (True, pytest.approx([4] * len(losses)))


def test_padded_tokens_get_an_attention_mask_and_ignored_labels(target, tmp_path):
    @on_ranks(target)
    def _(client):
        torch.manual_seed(0)
        model, loader = BertForTokenClassification(BertConfig(vocab_size=32, **TINY)), DataLoader(client, "tokens")
        output = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=3)).predict(loader)
        for number in range(23):
            length = number % 4 + 1
            assert output.label_ids[number].tolist() == [number % 3] * length + [-100] * (4 - length)
            alone = model(torch.full((1, length), number + 1)).logits[0].detach()
            np.testing.assert_allclose(output.predictions[number, :length], alone, atol=1e-6)


def test_a_collator_gets_samples_and_a_transform_gets_batches(target, tmp_path):
    @on_ranks(target, 1)
    def _(client):
        def first_batch(loader, **options):
            model = BertForTokenClassification(BertConfig(vocab_size=32, **TINY))
            args = arguments(tmp_path, per_device_train_batch_size=2)
            return next(iter(Trainer(model, args, train_dataset=loader, **options).get_train_dataloader()))

        samples = first_batch(DataLoader(client, "tokens"), data_collator=list)
        assert [{name: value.tolist() for name, value in sample.items()} for sample in samples] == [
            {"input_ids": [1], "labels": [0]},
            {"input_ids": [2, 2], "labels": [1, 1]},
        ]
        assert first_batch(DataLoader(client, "tokens", transform=lambda batch: {"n": len(batch.ids)})) == {"n": 2}
        with pytest.raises(feedline.InvalidRequestError, match="not a tuple"):
            first_batch(DataLoader(client, "tokens", transform=tuple))
        with pytest.raises(feedline.InvalidRequestError, match=r"`features: \{input_ids: word\}`"):
            first_batch(DataLoader(client, "text"))
        with pytest.raises(feedline.InvalidRequestError, match="set per_device_train_batch_size"):
            first_batch(DataLoader(client, "tokens", batch_size=3))


def test_other_datasets_are_read_as_ever(target, tmp_path):
    @on_ranks(target)
    def _(client):
        samples = [{"numbers": torch.tensor([float(number)]), "labels": 0} for number in range(23)]
        trainer = Trainer(Echo(), arguments(tmp_path, save_strategy="epoch"), train_dataset=samples)
        trainer.evaluate(DataLoader(client, "rows"))
        assert trainer.train().global_step == 6
        assert trainer.predict(samples).predictions.tolist() == list(range(23))


def test_the_stock_trainer_gets_all_of_the_data_or_an_error(target, tmp_path):
    class Samples(torch.utils.data.IterableDataset):
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            for features, labels in self.loader:
                yield from ({"numbers": row, "labels": label} for row, label in zip(features, labels, strict=True))

    @on_ranks(target)
    def _(client):
        args, shared = arguments(tmp_path, max_steps=50), DataLoader(client, "1000_rows", batch_size=10)
        with pytest.raises(feedline.InvalidRequestError, match=r"feedline\.transformers\.Trainer"):
            transformers.Trainer(Echo(), args, train_dataset=shared).train()

        whole = DataLoader(client, "1000_rows", batch_size=10, rank=0, world_size=1)
        transformers.Trainer(model := Echo(), args, train_dataset=Samples(whole)).train()
        assert sorted(joined(joined(from_all(model.trained)))) == list(range(1000))

        trainer = transformers.Trainer(Echo(), args, train_dataset=Samples(shared))
        if dist.get_rank() == 0:  # It reads for both, and fails before the other would hear from it.
            with pytest.raises(feedline.InvalidRequestError, match="with no dataset round it"):
                next(iter(trainer.get_train_dataloader()))


def test_a_run_killed_within_an_epoch_ends_with_the_same_bits(target, tmp_path):
    class Killer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 6:
                die()

    def train(client, folder, step=None, callbacks=None, **options):
        options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "learning_rate": 0.01} | options
        args = arguments(tmp_path / folder, save_strategy="steps" if callbacks else "no", save_steps=1, **options)
        trainer = Trainer(model := vision_model(), args, None, DataLoader(client, "flawed_train"), callbacks=callbacks)
        trainer.train(step and str(tmp_path / f"{folder}/checkpoint-{step}"))
        return weights(model), trainer.callback_handler.train_dataloader.stats().batches

    unbroken = on_ranks(target)(lambda client: train(client, "unbroken"))  # An epoch has 7 batches, in 4 steps.
    on_ranks(target, killed=True)(lambda client: train(client, "killed", callbacks=[Killer()]))
    state = json.loads((tmp_path / "killed/checkpoint-5/trainer_state.json").read_text())
    saved = state["stateful_callbacks"]["FeedlinePosition"]["data"]
    assert (saved["epoch"], saved["position"]) == (1, 32)

    @on_ranks(target)
    def resumed(client):
        with pytest.raises(feedline.StateMismatchError, match="Keep the product"):
            train(client, "killed", 5, per_device_train_batch_size=4)
        return [train(client, "killed", 5), train(client, "killed", 4, restore_callback_states_from_checkpoint=True)]

    assert resumed == [[(bits, 21 - 9), (bits, 21 - 7)] for bits, _ in unbroken]

    @on_ranks(target, 1)
    def _(client):
        assert train(client, "killed", 5, per_device_train_batch_size=16)[1] == 21 - 9
        with pytest.raises(feedline.StateMismatchError, match="saved with seed=42"):
            train(client, "killed", 5, per_device_train_batch_size=16, seed=1)


def test_a_live_dataset_is_resumed_from_its_start_if_that_is_asked_for(target, tmp_path):
    @on_ranks(target, 1)
    def _(client):
        def train(resumes, **options):
            args = arguments(tmp_path, per_device_train_batch_size=4, save_strategy="steps", **options)
            Trainer(model := Echo(), args, train_dataset=DataLoader(client, "live")).train(resumes)
            return joined(model.trained)

        assert train(False, max_steps=4) == [*range(10), *range(4)]
        with pytest.raises(feedline.InvalidRequestError, match="ignore_data_skip=True"):
            train(True, max_steps=5)
        assert train(True, max_steps=5, ignore_data_skip=True) == [0, 1, 2, 3]


def test_the_example_and_the_manuals_lines_run(target, tmp_path, capfd):
    main = runpy.run_path(ROOT / "examples/train_transformers.py")["main"]
    for epochs, world_size in [(1, 2), (2, 1)]:  # The second run goes on from the first.
        options = [target, str(tmp_path), "--epochs", str(epochs), "--batch-size", "4"]
        on_ranks(target, world_size)(lambda _, options=options: main(options, standalone_mode=False))
        assert len(re.findall(r"\d+ of 23 right", capfd.readouterr().out)) == 1
        assert (tmp_path / f"checkpoint-{6 * epochs}").exists()

    @on_ranks(target, 1)
    def _(client):
        names = run_section(
            "Hugging Face's Trainer", GUIDE, client=client, model=vision_model(), args=arguments(tmp_path)
        )
        assert (names["trainer"].state.global_step, names["output"].predictions.shape) == (9, (23, 3))


def causal_model(kind="llama"):
    """Its weights are large, so that any attention to another document changes the loss."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=1000, initializer_range=0.5, **shape, **dropout)
    return transformers.AutoModelForCausalLM.from_config(config)


def summed_loss(logits, labels):
    logits, labels = torch.as_tensor(logits)[:, :-1], torch.as_tensor(labels)[:, 1:]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").item()


def loss_one_by_one(client, model):
    """The summed loss on the documents of the pipeline "packed", and the number of its targets."""
    total = targets = 0
    for features, labels in client.stream("documents", batch_size=1):
        total += summed_loss(model(torch.tensor(features["input_ids"])).logits, labels)
        targets += int((labels[:, 1:] != -100).sum())
    return total, targets


@pytest.mark.parametrize(("kind", "use_cache"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_the_loss_on_packed_rows_is_that_on_their_documents_one_by_one(target, tmp_path, kind, use_cache):
    @on_ranks(target, 1)
    def _(client):
        model, rows = causal_model(kind), DataLoader(client, "packed")
        expected, targets = loss_one_by_one(client, model)
        # A tokenizer makes Trainer add a collator, whose attention_mask would join the documents, as a cache would.
        tokenizer = transformers.GPT2Tokenizer(pad_token="<|endoftext|>")
        args = arguments(tmp_path, use_cache=use_cache, per_device_train_batch_size=100, max_steps=1)
        trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
        assert summed_loss(*trainer.predict(rows)[:2]) == pytest.approx(expected, rel=1e-5)
        assert trainer.train().training_loss * targets == pytest.approx(expected, rel=1e-5)

        features, labels = next(client.stream("packed", batch_size=100))
        joined = causal_model(kind)(**{name: torch.tensor(value) for name, value in features.items()}).logits
        assert summed_loss(joined, labels) != pytest.approx(expected, rel=1e-4)


def test_the_loss_on_a_padded_batch_is_that_on_its_documents_one_by_one(target, tmp_path):
    @on_ranks(target, 1)
    def _(client):
        expected, targets = loss_one_by_one(client, model := causal_model())
        args = arguments(tmp_path, per_device_train_batch_size=1000, max_steps=1)
        rows, tokenizer = DataLoader(client, "documents"), transformers.GPT2Tokenizer()
        features, labels = next(client.stream("documents", batch_size=1000))
        assert not features["attention_mask"].all()
        loss = model(**{name: torch.tensor(value) for name, value in (features | {"labels": labels}).items()}).loss
        assert loss.item() * targets == pytest.approx(expected, rel=1e-5)
        trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
        assert trainer.train().training_loss * targets == pytest.approx(expected, rel=1e-5)


def test_flash_attention_is_told_where_the_documents_of_packed_rows_begin(target, tmp_path):
    def by_sequence(q, k, v, cu_seqlens_q, cu_seqlens_k):
        """Does what FlashAttention's kernel for sequences of varying length does, which needs a GPU."""
        parts = ([each[start:stop].transpose(0, 1) for each in (q, k, v)] for start, stop in pairwise(cu_seqlens_q))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*part, is_causal=True).transpose(0, 1) for part in parts])

    @on_ranks(target, 1)
    def _(client):
        expected, _ = loss_one_by_one(client, model := causal_model())
        kernels = (None, by_sequence, None, None, None), (lambda **_: {}, None)
        transformers.modeling_flash_attention_utils.lazy_import_flash_attention = lambda *_: kernels
        model.config._attn_implementation = "flash_attention_2"
        prediction = Trainer(model, arguments(tmp_path)).predict(DataLoader(client, "packed"))
        assert summed_loss(*prediction[:2]) == pytest.approx(expected, rel=1e-5)


def test_packed_rows_are_refused_where_their_documents_would_attend_to_each_other(target, tmp_path):
    @on_ranks(target, 1)
    def _(client):
        for model, collator, message in ((causal_model("bloom"), None, "no position_ids"), (None, list, "collator")):
            trainer = Trainer(model or causal_model(), arguments(tmp_path), collator)
            with pytest.raises(feedline.InvalidRequestError, match=message):
                trainer.predict(DataLoader(client, "packed"))


def test_the_language_model_example_learns(target, tmp_path):
    data = write_jsonl(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": "The fox"} for n in range(100)])
    options = "--tokenizer", tokenizer_file(tmp_path / "tokenizer").parent, "--length", 32, "--steps", 10

    @on_ranks(target, 1)
    def output(client):
        main = runpy.run_path(str(ROOT / "examples/train_language_model.py"))["main"]
        return CliRunner().invoke(main, [*map(str, (data, tmp_path / "out", *options))], catch_exceptions=False).stdout

    before, after = map(float, re.search(r"went from (\S+) to (\S+)", output[0]).groups())
    assert after < before - 1
