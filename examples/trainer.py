"""A trainer's loop without a model. It needs only the client.

python examples/trainer.py localhost:50051
"""

import sys
import time
from pathlib import Path

import click

import feedline

REPORT_SECONDS = 30


def train(client: feedline.Client, name: str, epochs: int | None, step_seconds: float) -> None:
    stream = client.stream(name, batch_size=64, epochs=epochs, tag="example")
    unit, report_at = "samples", 0.0
    for epoch in stream.by_epoch():
        seen = 0
        for batch in epoch:
            features, _labels = batch
            time.sleep(step_seconds)  # A training step goes here.
            seen += int(batch.valid.sum())
            unit = "images" if getattr(features, "ndim", 0) == 4 else "samples"
        if epochs is not None or time.monotonic() >= report_at:
            stats, report_at = stream.stats(), time.monotonic() + REPORT_SECONDS
            print(
                f"Epoch {epoch.number}: {seen:,} {unit}. {stats.samples_per_second:,.0f} {unit}/s so far, "
                f"waiting {stats.wait_fraction:.0%} of the time, limited by {stats.bottleneck}",
                flush=True,
            )


@click.command()
@click.argument("target", envvar="FEEDLINE_TARGET")
@click.argument("name", required=False)
@click.option("--forever", is_flag=True, help="Go on after two epochs, and report now and then.")
@click.option("--step-seconds", type=click.FloatRange(0), default=0.0, help="How long a training step takes.")
@click.option("--token-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Holds one token.")
def main(target: str, name: str | None, forever: bool, step_seconds: float, token_file: Path | None) -> None:
    """Read the pipeline NAME from TARGET: by default `train`, or else the first."""
    try:
        with feedline.connect(target, token=token_file.read_text() if token_file else None) as client:
            names = list(client.pipelines())
            train(client, name or ("train" if "train" in names else names[0]), None if forever else 2, step_seconds)
    except feedline.FeedlineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
