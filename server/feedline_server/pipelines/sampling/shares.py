"""Computes a pipeline's order from its `sampling` and the weights of its `mix`.

An epoch is divided among the sources, each source's share among its classes, and each class's among its samples.
"""

import math
from collections.abc import Sequence

import numpy as np

from feedline._display.terminal import counted
from feedline._protocol.arguments import unknown
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.pipelines.pipeline import Pipeline, Sampling
from feedline_server.pipelines.sampling.columns import SampleClasses, SamplingColumns
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder, SampleWeightsOrder, WeightedOrder, Weights
from feedline_server.sources.base import open_source
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.reader import Reader, ids_in
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages import Stage


def check_sampling(definition: Pipeline) -> None:
    """Refuse the options that cannot go together, before any sample is read."""
    if definition.sampling is not None and isinstance(definition.source, LiveDataset | OnRequest):
        raise PipelineError("sampling: this source has no numbered samples to choose from")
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
    shares, bounds = _sources(definition, whole, builder)
    if not definition.shuffle:
        builder.notes.append("the mix's weights count only in streams that ask for shuffle=True")
    if isinstance(sampling, Sampling):
        columns = SamplingColumns(definition, whole, builder)
        return _sampled(sampling, columns, shares, bounds, labels, builder.notes), columns.checks
    drawn = np.flatnonzero(shares)
    return GroupTurnsOrder(shares[drawn], bounds[drawn], np.diff(bounds)[drawn]), {}


def _sources(definition: Pipeline, whole: Reader, builder: PipelineBuilder) -> tuple[Weights, Ids]:
    """Give each source's share, and the ids at which sources begin and end. Without weights, all count as one."""
    mix, count = definition.source, len(builder.reader)
    if not isinstance(mix, Mix) or mix.weights is None:
        return np.ones(1), np.array([0, count])
    bounds = np.cumsum([0, *(len(open_source(source, builder.context)) for source in mix.sources)])
    if (ids := ids_in(whole, builder.reader)) is not None:
        bounds = ids.searchsorted(bounds)
    shares = np.array(mix.weights) / max(mix.weights)
    shares /= math.fsum(shares)
    for number, (share, size) in enumerate(zip(shares.tolist(), np.diff(bounds).tolist(), strict=True)):
        if share and not size:
            raise PipelineError(
                f"mix: the split, limit or filter leaves no sample of sources[{number}], so it cannot have its share"
            )
        passes = f"{share * count / size:.3g} times its {counted(size, 'sample')}" if size else "no samples"
        builder.notes.append(f"sources[{number}] has {share:.1%} of a shuffled epoch, which is {passes}")
    return shares, bounds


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
    sources = np.repeat(np.arange(len(source_shares)), np.diff(bounds))

    wanted = columns.readable & (source_shares > 0)[sources]
    wanted[wanted] = factors[classes.numbers[wanted]] > 0
    members = np.flatnonzero(wanted if weights is None else wanted & (weights > 0))
    # A group is one class of one source.
    pairs = sources[members] * len(factors) + classes.numbers[members]
    pairs, groups, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
    source_of, class_of = np.divmod(pairs, len(factors))
    if empty := sorted(set(np.flatnonzero(source_shares).tolist()).difference(source_of.tolist())):
        which = f" of sources[{empty[0]}]" if len(source_shares) > 1 else ""
        raise PipelineError(f"sampling: every sample{which} has a weight of 0 or is bad, so none can be drawn")
    evened = (sizes ** (1 - sampling.strength)).astype(np.float32)  # Machines differ in the last bits of a power.
    shares = _divided(source_shares, source_of, factors[class_of] / len(members) * evened)

    order: WeightedOrder
    if weights is None:
        order = GroupTurnsOrder(shares, np.cumsum(sizes) - sizes, sizes, members[np.argsort(groups, kind="stable")])
        chances = shares / sizes
    else:
        chances = _divided(shares, groups, weights[members])
        order = SampleWeightsOrder(members, chances, groups)
    times = f"{chances.min() * count:.3g} to {chances.max() * count:.3g}"
    notes.append(f"in a shuffled epoch, a sample comes {times} times on average")
    bad = count - int(columns.readable.sum())
    for number, why in ((count - len(members) - bad, "with a weight of 0"), (bad, "whose class or weight is bad")):
        if number:
            notes.append(f"never drawn: {counted(number, 'sample')} {why}")
    return order


def _classes(
    sampling: Sampling, columns: SamplingColumns, labels: Sequence[str], notes: list[str], *, by_source: bool
) -> SampleClasses:
    if not sampling.balance:
        return SampleClasses(np.zeros(len(columns.readable), np.int64), [""], [])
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


def _divided(shares: Weights, owners: Ids, weights: Weights) -> Weights:
    """Divide each owner's share among its parts by their weights. Sums are taken in one order on any machine."""
    largest = np.zeros(len(shares))
    np.maximum.at(largest, owners, weights)
    scaled = weights / largest[owners]  # This keeps the sums from overflowing.
    parts: Weights = shares[owners] * scaled / np.bincount(owners, scaled)[owners]
    return parts
