"""Puts the messages of a simulated run back in the order of their ticks."""

import heapq
import itertools
import math
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from carla_sync.messages import cdr, topics
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan

Item = TypeVar("Item")


class TickOrder(Generic[Item]):
    """Holds back a simulated run's messages, and releases them in the order of their ticks.

    DDS keeps each topic in order, but not one topic against another. A bag needs that too: a player
    must send /tf before the sensors, and a split or a pause must fall between two ticks. Within a
    tick, the simulated topics come in the order that `RunPlan` lists them, and any others after
    them.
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
        # The time of each tick so far, and by topic the messages that have no stamp: those that
        # wait to learn their tick's time, and the number of those that have learnt it.
        self._ticks_ns = array("q")
        self._untimed: defaultdict[str, deque[Item]] = defaultdict(deque)
        self._timed: Counter[str] = Counter()

    def add_planned(self, topic: PlannedTopic, data: bytes, item: Item) -> None:
        """Adds a message of the simulated run. For a type with no header stamp, the topic's n-th
        message gets the time of the n-th /tf message, since both come once per tick."""
        if topic.is_stamped:
            time_ns = topic.log_time_ns(cdr.peek_stamp_ns(data, topic.type))
            self.add(topic.name, time_ns, item)
            if topic.name != topics.TF:
                return
            self._ticks_ns.append(time_ns)
        else:
            self._untimed[topic.name].append(item)
        for name, items in self._untimed.items():
            while items and self._timed[name] < len(self._ticks_ns):
                self.add(name, self._ticks_ns[self._timed[name]], items.popleft())
                self._timed[name] += 1

    def add(self, topic: str, log_time_ns: int, item: Item) -> None:
        rank, planned = self._topics.get(topic, (len(self._topics), None))
        if planned and topic in self._reached_ns:
            self._reached_ns[topic] = log_time_ns if planned.rate_hz else math.inf
        self.newest_ns = max(self.newest_ns, log_time_ns)
        heapq.heappush(self._held, (log_time_ns, rank, next(self._numbers), item))

    def release(self, *, everything: bool = False) -> Iterator[tuple[int, Item]]:
        """Yields held items with their log times, in order, once no earlier message can still
        arrive. Our bridge node is never more than MAX_LAG_NS ahead on any topic, so a slow sensor
        holds nothing back for longer."""
        until_ns = max(min(self._reached_ns.values()), self.newest_ns - MAX_LAG_NS - 1)
        while self._held and (everything or self._held[0][0] <= until_ns):
            log_time_ns, _, _, item = heapq.heappop(self._held)
            yield log_time_ns, item
