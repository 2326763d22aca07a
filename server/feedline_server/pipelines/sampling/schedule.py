"""The order of a mix whose weights change during the run.

What stands at a position depends only on the phases that have begun by then. So an edit to later ones changes nothing
that was served, and a schedule begins exactly as a mix with its first weights does.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder, WeightedOrder

_SEEDS_KEPT = 64


class ScheduledOrder(WeightedOrder):
    """Follows one order after another. A source, or a class within it, goes on where the phases before have left it."""

    def __init__(self, phases: Sequence[tuple[int, WeightedOrder]]) -> None:
        """Each phase has the position of the run at which it starts, and its order. The first starts at 0."""
        self._starts, self._orders = np.array([start for start, _ in phases]), [order for _, order in phases]
        self.fingerprint = self._orders[0].fingerprint
        self.changes = [(start, order.fingerprint) for start, order in phases[1:]]
        """Where each later phase starts, and its fingerprint. `fingerprint` covers only the first."""
        self.candidates = max(order.candidates for order in self._orders)
        # Groups are numbered as they first appear, so a later phase renumbers none.
        known: dict[int, int] = {}
        self._groups = [
            (order, np.array([known.setdefault(member, len(known)) for member in order.first_members().tolist()]))
            for order in self._orders
            if isinstance(order, GroupTurnsOrder)
        ]
        self._group_count = len(known)
        self._turns_by_seed: dict[int, list[Ids]] = {}

    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        run, ids = keys.in_run(num_samples), np.empty_like(keys.positions)
        for phase, rows in self._divide(run):
            if self._groups:
                order, numbers = self._groups[phase]
                ids[rows] = order.ids_since(int(self._starts[phase]), run[rows], numbers, self._earlier(run)[phase])
            else:  # Samples that are drawn by their own weights have no turns to carry over.
                ids[rows] = self._orders[phase].ids(keys[rows], num_samples)
        return ids

    def fillers(self, keys: RandomKeys, num_samples: int, probe: int) -> Ids:
        ids = np.empty_like(keys.positions)
        within_epoch = RandomKeys(keys.seed, keys.epoch, keys.positions.clip(max=num_samples - 1))
        for phase, rows in self._divide(within_epoch.in_run(num_samples)):
            ids[rows] = self._orders[phase].fillers(keys[rows], num_samples, probe)
        return ids

    def _divide(self, run: RandomKeys) -> Iterator[tuple[int, Ids]]:
        """Yield each phase that has some of the positions, with their rows."""
        phases = self._starts.searchsorted(run.positions, "right") - 1
        for phase in np.flatnonzero(np.bincount(phases)).tolist():
            yield phase, np.flatnonzero(phases == phase)

    def _earlier(self, run: RandomKeys) -> list[Ids]:
        """For each phase, give the number of turns that each of its groups has had before it starts."""
        if (earlier := self._turns_by_seed.get(run.seed)) is None:
            earlier, turns, starts = [], np.zeros(self._group_count, np.int64), self._starts.tolist()
            for (order, numbers), start, stop in zip(self._groups, starts, [*starts[1:], starts[-1]], strict=True):
                earlier.append(turns[numbers])
                turns[numbers] += order.turns_taken(run, start, stop)
            kept = list(self._turns_by_seed.items())[1 - _SEEDS_KEPT :]
            self._turns_by_seed = dict([*kept, (run.seed, earlier)])
        return earlier
