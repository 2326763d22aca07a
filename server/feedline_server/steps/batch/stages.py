"""The way of a whole batch through the batch steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from feedline import BadDataError
from feedline_server.core.samples import Column, Schema, Slice

KEEP_ROWS = "Each result must keep the batch's rows as its first axis, since ids and valid line up with them"


@dataclass(frozen=True)
class BatchStage:
    what: str
    make: Callable[[Slice], Mapping[str, Column]]
    """Gives the fields `made`. The batch's arrays are read-only, since other streams may share their memory."""
    made: Schema
    passed: frozenset[str]
    """The fields that go on as they are, with their lengths."""
    mixes_rows: bool = False

    def __call__(self, batch: Slice) -> None:
        batch.fields = {name: _read_only(column) for name, column in batch.fields.items()}
        results = self.make(batch)
        for name, field in self.made.items():
            shape, declared = results[name].shape, (len(batch), *field.shape)
            if len(shape) != len(declared) or any(a not in (None, b) for a, b in zip(declared, shape, strict=True)):
                raise BadDataError(
                    f'{self.what} gave "{name}" the shape {list(shape)}, not {len(batch)} rows of {field.spec(name)}. '
                    f"{KEEP_ROWS}"
                )
        batch.fields = {name: batch.fields[name] for name in self.passed} | dict(results)
        batch.lengths = {name: lengths for name, lengths in batch.lengths.items() if name in self.passed}


@dataclass(frozen=True)
class BatchRoute:
    stages: Sequence[BatchStage]
    row_bytes: int
    """About what the stages' results take for a row, beside the batch that they are made from."""

    @property
    def mixes_rows(self) -> str | None:
        """A step that is known to put samples together."""
        return next((stage.what for stage in self.stages if stage.mixes_rows), None)

    def process(self, batch: Slice) -> None:
        for stage in self.stages:
            stage(batch)


def _read_only(column: Column) -> Column:
    view = column.view()
    view.flags.writeable = False
    return view
