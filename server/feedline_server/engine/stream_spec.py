"""What the engine needs to know about the stream for which it makes batches."""

from dataclasses import dataclass, field

from feedline._protocol.layout import Cursor, Layout
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids
from feedline_server.engine.assembly import Allocate
from feedline_server.engine.shared_rows import SharedRows, SharingKey
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.sampling.groups import Group


@dataclass(frozen=True)
class LoadedItems:
    """The items that a trainer has sent with `client.load`. They are all the samples of their pipeline."""

    first_position: int
    ids: Ids


@dataclass(frozen=True)
class StreamSpec:
    """The trainer who asks, and everything that its batches depend on besides the cursor."""

    pipeline: CompiledPipeline
    layout: Layout
    seed: int
    shuffle: bool
    trainer: str
    shared_rows: SharedRows = field(default_factory=lambda: SharedRows(capacity=0))
    items: LoadedItems | None = None
    reads_along: bool = False
    """Whether the stream began while the pipeline's cache was filling, so that its fields were not yet final."""
    allocate: Allocate | None = None

    def group_at(self, cursor: Cursor) -> Group | None:
        """The group of like samples that a step takes its samples from, if the stream has such groups."""
        if (groups := self.pipeline.groups) is None or not self.layout.group_size:
            return None
        return groups.group_at(self.seed, *cursor, shuffle=self.shuffle)

    def ids_at(self, start: Cursor, positions: Ids) -> Ids:
        """The samples at some positions of the steps from `start` on. With groups, they must be of one step."""
        if (group := self.group_at(start)) is not None:
            return group.ids[positions - group.start]
        if not self.shuffle:
            return self.pipeline.in_order(positions)
        return self.pipeline.shuffled(RandomKeys(self.seed, start.epoch, positions), self.layout.num_samples)

    @property
    def sharing_key(self) -> SharingKey | None:
        """None if the stream's rows cannot be shared with other streams, or are too cheap to be worth it."""
        info, is_costly = self.pipeline.sample_info, self.pipeline.is_costly
        if not self.shared_rows.capacity or self.reads_along or not info.deterministic or not is_costly:
            return None
        return SharingKey(info.name, info.output_fingerprint, self.seed, self.shuffle)
