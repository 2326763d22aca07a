"""Trains a small network with Hugging Face's Trainer on what `feedline serve photos/` serves, and resumes if killed.

python examples/train_transformers.py localhost:50051 out/transformers
torchrun --nproc-per-node 2 examples/train_transformers.py localhost:50051 out/transformers
"""

import os
from pathlib import Path

import click
import torch
from transformers import ConvNextConfig, ConvNextForImageClassification, EvalPrediction, TrainingArguments, set_seed

import feedline.torch
import feedline.transformers


def network(classes: int) -> torch.nn.Module:
    """For a pretrained network, use `AutoModelForImageClassification.from_pretrained` instead."""
    config = ConvNextConfig(num_labels=classes, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
    return ConvNextForImageClassification(config)


def count_right(prediction: EvalPrediction) -> dict[str, int]:
    is_right = prediction.predictions.argmax(1) == prediction.label_ids
    return {"right": int(is_right.sum()), "samples": len(is_right)}


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=5)
@click.option("--batch-size", default=32, help="Over all processes.")
def main(target: str, folder: Path, epochs: int, batch_size: int) -> None:
    """Train on the server at TARGET, with checkpoints in FOLDER."""
    args = TrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size // int(os.environ.get("WORLD_SIZE", 1)),
        learning_rate=1e-3,
        save_steps=10,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    )
    with feedline.connect(target) as client:
        held_out = next((name for name in client.pipelines() if name != "train"), "train")
        train = feedline.torch.DataLoader(client, "train", mean=0.5, std=0.25)
        validation = feedline.torch.DataLoader(client, held_out, mean=0.5, std=0.25)

        set_seed(args.seed)
        model = network(len(train.info.classes or ()))
        trainer = feedline.transformers.Trainer(
            model, args, train_dataset=train, eval_dataset=validation, compute_metrics=count_right
        )
        # Trainer writes this file last, so a checkpoint that has it is complete.
        finished = (path.parent for path in folder.glob("checkpoint-*/trainer_state.json"))
        latest = max(finished, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
        trainer.train(resume_from_checkpoint=latest and str(latest))
        metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"{metrics['eval_right']} of {metrics['eval_samples']} right in {held_out}", flush=True)


if __name__ == "__main__":
    main()
