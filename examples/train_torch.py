"""Trains a small network with PyTorch on what `feedline serve photos/` serves. Kill it and start it again: it goes on.

python examples/train_torch.py localhost:50051 out/torch
torchrun --nproc-per-node 2 examples/train_torch.py localhost:50051 out/torch
"""

import os
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

import feedline.torch


def network(classes: int) -> nn.Module:
    layers = [nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def save(parts: dict[str, Any], path: Path) -> None:
    """Replace one file in one step, so that the weights and the place in the data always belong together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial := path.with_suffix(".partial"))
    partial.replace(path)


def evaluate(model: nn.Module, loader: feedline.torch.DataLoader) -> str:
    counts = torch.zeros(2, dtype=torch.int64, device=loader.device)
    with torch.no_grad():
        for batch in loader:
            is_right = model(batch.features).argmax(1) == batch.labels
            # A batch in which no file can be read holds one filler, which is not valid.
            counts += torch.stack([(is_right & batch.valid).sum(), batch.valid.sum()])
    if dist.is_initialized():
        dist.all_reduce(counts)
    return f"{counts[0]} of {counts[1]} right"


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=5)
@click.option("--batch-size", default=32, help="Over all processes.")
@click.option("--save-every", default=10, help="Steps.")
def main(target: str, folder: Path, epochs: int, batch_size: int, save_every: int) -> None:
    """Train on the server at TARGET, with a checkpoint in FOLDER."""
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if world_size := int(os.environ.get("WORLD_SIZE", 0)):
        dist.init_process_group("gloo" if device == "cpu" else "nccl")

    with feedline.connect(target) as client:
        held_out = next((name for name in client.pipelines() if name != "train"), "train")
        options: dict[str, Any] = {"batch_size": batch_size // (world_size or 1), "mean": 0.5, "std": 0.25}
        train = feedline.torch.DataLoader(client, "train", device=device, **options)
        validation = feedline.torch.DataLoader(client, held_out, device=device, **options)

        torch.manual_seed(0)
        model = network(len(train.info.classes or ())).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        parts = {"model": model, "optimizer": optimizer, "data": train}
        if (checkpoint := folder / "checkpoint.pt").exists():
            for name, state in torch.load(checkpoint, map_location="cpu").items():
                parts[name].load_state_dict(state)
        parallel = nn.parallel.DistributedDataParallel(model) if world_size else model

        for epoch in range(train.epoch, epochs):
            for batch in train:
                loss = nn.functional.cross_entropy(parallel(batch.features), batch.labels, reduction="sum")
                optimizer.zero_grad()
                (loss / train.batch_size).backward()  # Each sample weighs the same, also in a short batch.
                optimizer.step()
                if train.rank == 0 and (batch.step + 1) % save_every == 0:
                    save(parts, checkpoint)
            result = evaluate(model, validation)
            if train.rank == 0:
                print(f"Epoch {epoch}: {result} in {held_out}", flush=True)
                save(parts, checkpoint)
    if world_size:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
