"""Computes a pipeline's order from its `sampling` and the weights or the schedule of its `mix`.

An epoch is divided among the sources, each source's share among its classes, and each class's among its samples.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from feedline._display.terminal import counted
from feedline._protocol.arguments import unknown
from feedline_server.core.columns import spread_runs
from feedline_server.core.definition import describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Ids
from feedline_server.pipelines.pipeline import Pipeline, Sampling
from feedline_server.pipelines.sampling.columns import SampleClasses, SamplingColumns
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder, SampleWeightsOrder, WeightedOrder, Weights
from feedline_server.pipelines.sampling.schedule import ScheduledOrder
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.reader import Reader
from feedline_server.sources.remembered import Findings
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.code import MapStep
from feedline_server.steps.pack import Pack
from feedline_server.steps.remembered import remembered_after_steps
from feedline_server.steps.stages import Stage

_BLOCK = 1 << 16
_PHASES_SHOWN = 6


def check_sampling(definition: Pipeline) -> None:
    """Refuse the options that cannot go together, before any sample is read."""
    if definition.sampling is not None and isinstance(definition.source, LiveDataset | OnRequest):
        raise PipelineError("sampling: this source has no numbered samples to choose from")
    if definition.sampling is not None and any(isinstance(step, Pack) for step in definition.steps):
        raise PipelineError("sampling: a packed row has no one class or weight. Use a `mix` with `weights`")
    if definition.sampling is not None and definition.shuffle is False:
        raise PipelineError("sampling: with `shuffle: false` each sample comes once, so leave one of the two out")
    if isinstance(definition.shuffle, BlockShuffle) and (definition.sampling or definition.source.is_weighted):
        raise PipelineError(
            "shuffle: a shuffle in blocks gives each sample once, so it cannot follow `sampling` or a mix's `weights`. "
            "Use `shuffle: true`"
        )


def weighted_order(
    definition: Pipeline, whole: Reader, builder: PipelineBuilder, labels: Sequence[str]
) -> tuple[WeightedOrder | None, dict[str, Stage]]:
    """Make the order of the samples that are left after any split, limit and filter, or None if each comes once.

    Also give, by field, the checks that streams must run on each slice.
    """
    sampling = definition.sampling
    if builder.from_trainer or (sampling is None and not definition.source.is_weighted):
        return None, {}
    builder.reader.require_whole()
    schedule, bounds = _sources(definition, builder)
    if not definition.shuffle:
        builder.notes.append("the mix's weights count only in streams that ask for shuffle=True")
    columns = SamplingColumns(definition, whole, builder)
    phases: list[tuple[int, WeightedOrder]] = []
    for start, shares in schedule:
        if isinstance(sampling, Sampling):
            order, notes = _remembered_sampling(definition, sampling, builder, columns, shares, bounds, labels)
            builder.notes += [] if start else notes
        else:
            drawn = np.flatnonzero(shares)
            order = GroupTurnsOrder(shares[drawn], bounds[drawn], np.diff(bounds)[drawn])
        if not phases or order.fingerprint != phases[-1][1].fingerprint:  # Equal shares make no new phase.
            phases.append((start, order))
    return ScheduledOrder(phases) if len(phases) > 1 else phases[0][1], columns.checks


def _sources(definition: Pipeline, builder: PipelineBuilder) -> tuple[list[tuple[int, Weights]], Ids]:
    """Give the start of each phase with each source's share of the samples, and the ids at which sources begin and end.

    Without weights, all sources count as one.
    """
    mix, count = definition.source, len(builder.reader)
    if not isinstance(mix, Mix) or not mix.is_weighted:
        return [(0, np.ones(1))], np.array([0, count])
    bounds, schedule, notes = builder.source_bounds(), [], []
    sizes = np.diff(bounds)
    for start, weights in mix.phases:
        asked = shares = _normalized(np.array(weights))
        if (empty := np.flatnonzero((asked > 0) & (sizes == 0))).size:
            raise PipelineError(
                f"mix: the split, limit or filter leaves no sample of sources[{empty[0]}], so it cannot have its share"
            )
        if (rows := builder.packed) is not None:  # The weights are of tokens, so emptier rows must come more often.
            shares = _normalized(asked * np.diff(rows.source_bounds) / rows.source_tokens.clip(1))
        schedule.append((start, shares))
        passes = shares * count / sizes.clip(1)
        if mix.schedule is not None:
            notes.append(
                f"from sample {start:,}, the sources have {', '.join(f'{share:.1%}' for share in asked)}, "
                f"and an epoch has them {', '.join(f'{times:.3g}' for times in passes)} times"
            )
            continue
        for number, (share, times, size) in enumerate(zip(asked, passes, sizes.tolist(), strict=True)):
            amount = f"{times:.3g} times its {counted(size, 'sample')}" if size else "no samples"
            builder.notes.append(f"sources[{number}] has {share:.1%} of a shuffled epoch, which is {amount}")
    if len(notes) > _PHASES_SHOWN:
        notes[_PHASES_SHOWN - 2 : -1] = [f"the shares then change {len(notes) - _PHASES_SHOWN + 1} times"]
    builder.notes += notes
    return schedule, bounds


def _normalized(weights: Weights) -> Weights:
    scaled: Weights = weights / weights.max()
    return scaled / math.fsum(scaled)


def _remembered_sampling(
    definition: Pipeline,
    sampling: Sampling,
    builder: PipelineBuilder,
    columns: SamplingColumns,
    shares: Weights,
    bounds: Ids,
    labels: Sequence[str],
) -> tuple[WeightedOrder, list[str]]:
    """Give the order for one set of the sources' shares, and the notes on it."""

    def find() -> Findings:
        notes: list[str] = []
        plain, arrays = _sampled(sampling, columns, shares, bounds, labels, notes).saved()
        return {"order": plain, "notes": notes}, arrays

    runs_code = any(isinstance(step, MapStep) for step in definition.steps)
    runs_code |= builder.plan(builder.schema).runs_code  # Views may hold code too.
    question = [describe(sampling), shares.tolist(), labels, definition.on_error]
    found, arrays = remembered_after_steps(builder, possible=not runs_code).findings(
        f"the sampling of {builder.context.pipeline.name}", question, find
    )
    kind = GroupTurnsOrder if sampling.weights is None else SampleWeightsOrder
    return kind.restored(found["order"], arrays), found["notes"]


def _sampled(
    sampling: Sampling,
    columns: SamplingColumns,
    source_shares: Weights,
    bounds: Ids,
    labels: Sequence[str],
    notes: list[str],
) -> WeightedOrder:
    count = len(columns.readable)
    classes = _classes(sampling, columns, labels, notes, by_source=len(source_shares) > 1)
    factors = _factors(sampling, classes)
    weights = None if sampling.weights is None else columns.weights(sampling.weights)

    def drawn() -> Iterator[tuple[Ids, Ids]]:
        """Yield the samples that can be drawn, in blocks, with a number for each one's pair of source and class."""
        for start in range(0, count, _BLOCK):
            ids = start + np.flatnonzero(columns.readable[start : start + _BLOCK])
            sources, numbers = bounds.searchsorted(ids, "right") - 1, classes.numbers[ids]
            wanted = (source_shares[sources] > 0) & (factors[numbers] > 0)
            wanted &= True if weights is None else weights[ids] > 0
            yield ids[wanted], (sources * len(factors) + numbers)[wanted]

    by_pair = np.zeros(len(source_shares) * len(factors), np.int64)
    for _, block in drawn():
        np.add.at(by_pair, block, 1)
    pairs = np.flatnonzero(by_pair)  # Each of these is a group.
    sizes, members = by_pair[pairs], np.empty(by_pair.sum(), np.int64)
    source_of, class_of = np.divmod(pairs, len(factors))
    if empty := sorted(set(np.flatnonzero(source_shares).tolist()).difference(source_of.tolist())):
        which = f" of sources[{empty[0]}]" if len(source_shares) > 1 else ""
        raise PipelineError(f"sampling: every sample{which} has a weight of 0 or is bad, so none can be drawn")
    evened = (sizes ** (1 - sampling.strength)).astype(np.float32)  # Machines differ in the last bits of a power.
    shares = _divided(source_shares, source_of, factors[class_of] / len(members) * evened)

    order: WeightedOrder
    if weights is None:
        _sort_by_group(drawn(), by_pair, members)
        order = GroupTurnsOrder(shares, np.cumsum(sizes) - sizes, sizes, members)
        chances = shares / sizes
    else:
        groups, start = np.empty(len(members), np.min_scalar_type(len(pairs))), 0
        for ids, block in drawn():
            members[start : start + len(ids)], groups[start : start + len(ids)] = ids, pairs.searchsorted(block)
            start += len(ids)
        weights = weights[members]
        chances = _divided(shares, groups, weights)
        order = SampleWeightsOrder(members, chances, groups)
    times = f"{chances.min() * count:.3g} to {chances.max() * count:.3g}"
    notes.append(f"in a shuffled epoch, a sample comes {times} times on average")
    bad = count - int(columns.readable.sum())
    for number, why in ((count - len(members) - bad, "with a weight of 0"), (bad, "whose class or weight is bad")):
        if number:
            notes.append(f"never drawn: {counted(number, 'sample')} {why}")
    return order


def _sort_by_group(blocks: Iterable[tuple[Ids, Ids]], sizes: Ids, out: Ids) -> None:
    """Write ids in the order of their groups, which have these sizes. It is a stable sort that holds one block."""
    filled = np.cumsum(sizes) - sizes
    for ids, groups in blocks:
        order = groups.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")
        found, counts = np.unique(groups, return_counts=True)
        out[spread_runs(filled[found], counts)] = ids[order]
        filled[found] += counts


def _classes(
    sampling: Sampling, columns: SamplingColumns, labels: Sequence[str], notes: list[str], *, by_source: bool
) -> SampleClasses:
    if not sampling.balance:
        return SampleClasses(np.broadcast_to(np.int32(0), len(columns.readable)), [""], [])
    if sampling.balance is True and len(labels) != 1:
        has = "several labels" if labels else "no labels"
        raise PipelineError(f"sampling: the pipeline has {has}, so name the field to go by, as in {{balance: kind}}")
    name = sampling.balance if isinstance(sampling.balance, str) else labels[0]
    classes = columns.classes(name)
    unseen = f"; {len(classes.unseen):,} more have no sample" if classes.unseen else ""
    within = " within each source's share" * by_source
    notes.append(f'sampling balances {counted(len(classes.names), "class", "classes")} of "{name}"{within}{unseen}')
    return classes


def _factors(sampling: Sampling, classes: SampleClasses) -> Weights:
    """Give each class its factor from `class_weights`."""
    known = dict.fromkeys([*classes.names, *classes.unseen])
    flags = {name.title(): name for name in known if name.lower() in ("true", "false")}  # YAML loses their spelling.
    given = {name if name in known else flags.get(name, name): w for name, w in (sampling.class_weights or {}).items()}
    if strangers := [name for name in given if name not in known]:
        raise PipelineError(f"sampling.class_weights: {unknown('class', strangers[0], known)}")
    return np.array([given.get(name, 1.0) for name in classes.names])


def _divided(shares: Weights, owners: Column, weights: Weights) -> Weights:
    """Divide each owner's share among its parts by their weights. Sums are taken in one order on any machine."""
    largest = np.zeros(len(shares))
    np.maximum.at(largest, owners, weights)
    scaled = weights / largest[owners]  # This keeps the sums from overflowing.
    parts: Weights = shares[owners] * scaled / np.bincount(owners, scaled)[owners]
    return parts
