"""`keep: frames`: holds images and clouds until the frames show whether they are used."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from carla_sync.messages.cdr import Message
from carla_sync.messages.run import SyncPlan
from carla_sync.sync.synchroniser import Frame


class FrameGate:
    """A message may arrive before or after its frame. Each topic, and the frames, are in order."""

    def __init__(self, plan: SyncPlan, gated_topics: Iterable[str]) -> None:
        self._plan = plan
        self._held: dict[str, deque[Message]] = {topic: deque() for topic in gated_topics}
        self._wanted_ns: dict[str, set[int]] = {topic: set() for topic in self._held}
        # No later frame can use a message stamped before this.
        self._decided_ns = dict.fromkeys(self._held, 0)
        self.left_out: Counter[str] = Counter()

    def add_message(self, message: Message) -> Iterator[Message]:
        if message.topic in self._held:
            self._held[message.topic].append(message)
            yield from self._release(message.topic)
        else:
            yield message

    def add_frame(self, frame: Frame) -> Iterator[Message]:
        stamps_ns = {self._plan.reference: frame.reference_stamp_ns, **frame.stamps_ns}
        for topic in self._held:
            stamp_ns = stamps_ns.get(topic)
            if stamp_ns is not None and frame.complete:
                self._wanted_ns[topic].add(stamp_ns)
            self._decided_ns[topic] = frame.reference_stamp_ns if stamp_ns is None else stamp_ns
            yield from self._release(topic)

    def release_all(self) -> Iterator[Message]:
        """For a run whose last frames never came: undecided is not unused."""
        for held in self._held.values():
            while held:
                yield held.popleft()

    def discard_all(self) -> None:
        for message in self.release_all():
            self.left_out[message.topic] += 1

    def _release(self, topic: str) -> Iterator[Message]:
        held, wanted_ns = self._held[topic], self._wanted_ns[topic]
        while held and (
            held[0].stamp_ns in wanted_ns or held[0].stamp_ns < self._decided_ns[topic]
        ):
            message = held.popleft()
            if message.stamp_ns in wanted_ns:
                yield message
            else:
                self.left_out[topic] += 1
            wanted_ns -= {stamp_ns for stamp_ns in wanted_ns if stamp_ns <= message.stamp_ns}
