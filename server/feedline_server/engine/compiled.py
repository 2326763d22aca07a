"""A pipeline that is ready to serve: its source is open, its steps are stages, and its output is declared."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from feedline import PipelineInfo
from feedline._schema import leaves
from feedline_server.definition import describe
from feedline_server.engine.read_pool import retrying
from feedline_server.fingerprint import digest_of_value
from feedline_server.kernels import Kernel
from feedline_server.keyed import Keys
from feedline_server.pipeline import Pipeline
from feedline_server.samples import Slice
from feedline_server.selection import select
from feedline_server.sources import Reader
from feedline_server.steps import Stage
from feedline_server.steps.geometry import GeometricStep
from feedline_server.steps.render import Render

_SLICE_ROWS = 32  # Enough to spread Python's cost for a slice, few enough that a batch keeps several cores busy.
_SLICE_BYTES = 32 << 20
_PROBES = 64


class CompiledPipeline:
    def __init__(self, name: str, definition: Pipeline, reader: Reader, kernel: Kernel) -> None:
        self.name = name
        self.definition = definition
        self.reader = reader
        self.slice_rows = min(max(_SLICE_BYTES // max(reader.sample_bytes, 1), 1), _SLICE_ROWS)

        # Draws are keyed by a step's kind and occurrence, so adding a step of another kind moves no crop.
        occurrences: Counter[str] = Counter()
        geometric = []
        for step in definition.steps:
            assert isinstance(step, GeometricStep)
            geometric.append((step, f"{step.name} {occurrences[step.name]}"))
            occurrences[step.name] += 1
        render = Render(reader.schema, "image", geometric, kernel, reader.keys)
        render.settle_size(self._probes())
        self.stages: list[Stage] = [render]

        features, labels = select(render.schema, definition.features, definition.labels, reader.main_field)
        self.outputs = leaves(features, labels)
        self.row_bytes = sum(spec.typical_bytes for spec in self.outputs)
        self.info = PipelineInfo(
            name=name,
            num_samples=len(reader),
            features=features,
            labels=labels,
            classes=None if reader.classes is None else list(reader.classes),
            deterministic=True,
            shuffle=definition.shuffle,
            max_bad_fraction=definition.max_bad_fraction,
            order_fingerprint=dict(reader.fingerprint),
            output_fingerprint=digest_of_value(
                {
                    "order": dict(reader.fingerprint),
                    "steps": describe(definition.steps),
                    "outputs": [f"{spec.name} {spec}" for spec in self.outputs],
                    "kernel": [kernel.name, kernel.pixel_version],
                }
            ),
        )

    def process(self, samples: Slice) -> None:
        for stage in self.stages:
            stage(samples)

    def _probes(self) -> Iterator[Slice]:
        """A few samples from all over the source, as they are read."""
        for ids in np.unique(np.linspace(0, len(self.reader) - 1, _PROBES).astype(np.int64))[:, None]:
            samples = Slice(ids, Keys(0, 0, ids))
            self.reader.read(samples, self.reader.schema, retrying)
            yield samples
