"""Shares something scarce, such as memory, fairly between trainers.

Use it from one event loop. Only `Claim.grow` may be called from other threads.
"""

import asyncio
import threading
from bisect import insort
from collections import Counter, deque
from collections.abc import Hashable

from feedline_server.host.ceiling import MemoryCeiling


class Claim:
    """A place in a gate's line. From when `granted` is set, the claim holds its amount until it is released."""

    def __init__(self, gate: "FairGate", owner: Hashable, amount: int, due: tuple[int, ...]) -> None:
        self.owner = owner
        self.amount = amount
        self.excess = 0
        """What a claim on the whole capacity stands for beyond that."""
        self.due = due
        self.granted = asyncio.Event()
        self._gate: FairGate | None = gate
        self._is_whole = amount >= gate.capacity
        self._joined_at, self._ahead, self._moved = gate._grants, gate._claims_waiting, 0

    def moved_up(self) -> int:
        """The number of places that this claim has moved up in the line, as a measure of progress."""
        if self._gate is not None and not self.granted.is_set():
            self._moved = min(self._gate._grants - self._joined_at, self._ahead)
        return self._moved

    def release(self) -> None:
        """Give the amount back, or leave the line. A second call does nothing."""
        if self._gate is not None:
            with (gate := self._gate)._lock:
                self._gate = None
                gate._withdraw(self)

    def grow(self, amount: int) -> bool:
        """Hold `amount` in all, if there is room at once. A claim on the whole capacity stands for any amount."""
        if (gate := self._gate) is None:
            return False
        with gate._lock:
            if (more := amount - self.amount) <= self.excess:
                return True
            if self._gate is None:
                return False
            if self._is_whole:
                gate._excess, self.excess = gate._excess + more - self.excess, more
                return True
            if not gate._fits(more, gate.capacity + gate._headroom, is_alone=gate.used == self.amount):
                return False
            self.amount = amount
            gate.used += more
            gate._held[self.owner] += more
        return True

    def shrink(self, amount: int) -> None:
        """Give back all but `amount` of what has been granted."""
        if self._gate is not None and self.granted.is_set() and (excess := self.amount - max(amount, 1)) > 0:
            with self._gate._lock:
                self.amount -= excess
                self._gate._take_back(self.owner, excess)

    async def wait(self) -> None:
        """Wait until the claim is granted. If this is cancelled, the claim is released."""
        try:
            await self.granted.wait()
        except asyncio.CancelledError:
            self.release()
            raise


class FairGate:
    """Grants claims on a capacity. The owner who holds least goes next, and owners who hold equally much take turns.

    The last `reserve` units go only to owners who hold nothing, so that owners who are slow to give theirs back cannot
    shut the others out. Claims that have been granted may grow into the `headroom`, which lies beyond the capacity.
    While the `ceiling` has no room, the gate grants only half as much, or else one claim at a time.
    """

    def __init__(
        self, capacity: int, reserve: int = 0, headroom: int = 0, ceiling: MemoryCeiling | None = None
    ) -> None:
        self.capacity = capacity
        self.used = 0
        self._reserve, self._headroom = reserve, headroom
        self._lock = threading.Lock()
        self._held: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[Claim]] = {}
        self._claims_waiting = self._grants = self._excess = 0
        self._ceiling = ceiling
        if ceiling is not None:
            ceiling.claims.append(lambda: self.used + self._excess)

    def others_wait(self, owner: Hashable) -> bool:
        return any(other != owner for other in self._waiting)

    def claim(self, owner: Hashable, amount: int, due: tuple[int, ...] = ()) -> Claim:
        """Join the line, behind the owner's claims that are `due` no later. A claim is capped at the capacity."""
        claim = Claim(self, owner, min(amount, self.capacity), due)
        claim.excess = amount - claim.amount
        insort(self._waiting.setdefault(owner, deque()), claim, key=lambda each: each.due)
        self._claims_waiting += 1
        with self._lock:
            self._grant()
        return claim

    def seize(self, owner: Hashable, amount: int) -> Claim:
        """Count an amount that is already in use, whether or not there is room for it."""
        claim = Claim(self, owner, amount, ())
        with self._lock:
            self._give(claim)
        return claim

    def _withdraw(self, claim: Claim) -> None:
        if claim.granted.is_set():
            self._excess -= claim.excess
            self._take_back(claim.owner, claim.amount)
            return
        self._waiting[claim.owner].remove(claim)
        self._claims_waiting -= 1
        if not self._waiting[claim.owner]:
            del self._waiting[claim.owner]
        self._grant()

    def _take_back(self, owner: Hashable, amount: int) -> None:
        self.used -= amount
        self._held[owner] -= amount
        if not self._held[owner]:
            del self._held[owner]
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._held.__getitem__)
            line = self._waiting[owner]
            # Smaller claims may not overtake, since a large one might then never fit.
            room = self.capacity - (self._reserve if self._held[owner] else 0)
            if not self._fits(line[0].amount, room, is_alone=not self.used):
                return
            claim = line.popleft()
            del self._waiting[owner]
            if line:
                self._waiting[owner] = line
            self._claims_waiting -= 1
            self._grants += 1
            self._give(claim)

    def _fits(self, more: int, room: int, *, is_alone: bool) -> bool:
        if self.used + more > room:
            return False
        return is_alone or 2 * (self.used + more) <= room or self._ceiling is None or self._ceiling.has_room(more)

    def _give(self, claim: Claim) -> None:
        self._excess += claim.excess
        self.used += claim.amount
        self._held[claim.owner] += claim.amount
        claim.granted.set()
