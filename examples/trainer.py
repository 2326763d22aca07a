"""A trainer's loop without a model. It needs only the client.

python examples/trainer.py localhost:50051
"""

import sys

import feedline


def main(target: str, name: str = "train") -> None:
    with feedline.connect(target) as client:
        stream = client.stream(name, batch_size=64, epochs=2)
        for epoch in stream.by_epoch():
            seen = 0
            for batch in epoch:
                images, _labels = batch  # A training step goes here.
                seen += int(batch.valid.sum())
            print(f"Epoch {epoch.number}: {seen:,} images of {images.dtype}{list(images.shape[1:])}", flush=True)
        stats = stream.stats()
        print(f"Rate: {stats.samples_per_second:,.0f} images/s, limited by {stats.bottleneck}")


if __name__ == "__main__":
    main(*sys.argv[1:])
