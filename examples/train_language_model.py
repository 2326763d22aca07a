"""Fine-tunes a small causal model on packed questions and answers, with Hugging Face's Trainer.

python examples/train_language_model.py gsm8k.jsonl out/language-model
"""

from pathlib import Path

import click
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

import feedline.torch
import feedline.transformers
import feedline_server as fs

PARTS = {"train": 0.95, "validation": 0.05}


def network(vocabulary: int) -> torch.nn.Module:
    """For a pretrained network, use `AutoModelForCausalLM.from_pretrained` instead."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes))


@click.command(context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--tokenizer", "name", default="openai-community/gpt2", help="A model's name or folder.")
@click.option("--length", default=512, help="The tokens in a row.")
@click.option("--steps", default=50)
def main(data: Path, folder: Path, name: str, length: int, steps: int) -> None:
    """Train on DATA, which is JSON Lines with the fields `question` and `answer`, and save the model in FOLDER."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    preparation = [
        fs.Tokenize(prompt="question", field="answer", tokenizer=name, eos=tokenizer.eos_token),
        fs.Pack(length, split=False, too_long="drop"),
    ]
    pipelines = {part: fs.Pipeline(fs.Jsonl(data), preparation, split=fs.Split(PARTS, part)) for part in PARTS}
    args = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
    )
    with fs.serve(pipelines) as server, feedline.connect(server.target) as client:
        train, validation = (feedline.torch.DataLoader(client, part) for part in PARTS)
        set_seed(args.seed)
        trainer = feedline.transformers.Trainer(
            network(len(tokenizer)), args, train_dataset=train, eval_dataset=validation, processing_class=tokenizer
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"The loss on held-out answers went from {before:.2f} to {trainer.evaluate()['eval_loss']:.2f}")


if __name__ == "__main__":
    main()
