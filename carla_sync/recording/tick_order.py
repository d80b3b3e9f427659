"""Puts the messages of a simulated run back in the order of their ticks."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Generic, TypeVar

from carla_sync.recording.plan import MAX_LAG_NS, RunPlan

Item = TypeVar("Item")


class TickOrder(Generic[Item]):
    """DDS keeps each topic in order, but not one topic against another. A bag needs that too: a
    player must send /tf before the sensors, and a split or a pause must fall between two ticks.

    Within a tick, the plan's topics come in the plan's order, and any others after them.
    """

    def __init__(self, plan: RunPlan) -> None:
        self.newest_ns = plan.start_ns
        self._topics = {topic.name: (rank, topic) for rank, topic in enumerate(plan.topics)}
        # Events have no rate, so no tick can wait for them.
        self._reached_ns: dict[str, float] = {
            topic.name: -math.inf for topic in plan.topics if topic.rate_hz or topic.latched
        }
        self._held: list[tuple[int, int, int, Item]] = []
        self._numbers = itertools.count()

    def add(self, topic: str, log_time_ns: int, item: Item) -> None:
        rank, planned = self._topics.get(topic, (len(self._topics), None))
        if planned and topic in self._reached_ns:
            self._reached_ns[topic] = math.inf if planned.latched else log_time_ns
        self.newest_ns = max(self.newest_ns, log_time_ns)
        heapq.heappush(self._held, (log_time_ns, rank, next(self._numbers), item))

    def release(self, *, everything: bool = False) -> Iterator[tuple[int, Item]]:
        """Yields each log time and item that no message still to come can precede. The bridge is
        never more than MAX_LAG_NS ahead on any topic, so a slow sensor holds nothing for longer."""
        until_ns = max(min(self._reached_ns.values()), self.newest_ns - MAX_LAG_NS - 1)
        while self._held and (everything or self._held[0][0] <= until_ns):
            log_time_ns, _, _, item = heapq.heappop(self._held)
            yield log_time_ns, item
