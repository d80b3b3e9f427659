"""Stores only the images and clouds that are in a complete frame, which is a set of messages that
has been synchronised by timestamp."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from carla_sync.messages.cdr import Message
from carla_sync.recording.plan import MAX_LAG_NS, SyncPlan
from carla_sync.sync.synchroniser import MatchedFrame


class FrameGate:
    """Implements the rig's `keep: frames` setting: holds back images and clouds, and releases only
    those in a complete synchronised frame. A message may arrive before or after its frame, but each
    topic and the frames must arrive in order."""

    def __init__(self, plan: SyncPlan, gated_topics: Iterable[str]) -> None:
        self._plan = plan
        self._held: dict[str, deque[Message]] = {topic: deque() for topic in gated_topics}
        self._wanted_ns: dict[str, set[int]] = {topic: set() for topic in self._held}
        # No later frame can use a message stamped before this.
        self._decided_ns = dict.fromkeys(self._held, 0)
        # Reference messages whose frames have yet to come.
        self._awaited_ns: deque[int] = deque()
        self._newest_frame_ns = -1
        self.left_out: Counter[str] = Counter()

    def add_message(self, message: Message) -> Iterator[Message]:
        """Takes a message, and yields the messages that can now be stored."""
        if message.topic == self._plan.reference and message.stamp_ns > self._newest_frame_ns:
            self._awaited_ns.append(message.stamp_ns)
        if message.topic not in self._held:
            yield message
            return
        self._held[message.topic].append(message)
        # Between the frames of a slow reference, images that no frame can reach must not pile up.
        lag_ns = self._plan.limits.max_lag_ns or MAX_LAG_NS
        next_frame_ns = min([message.stamp_ns - lag_ns, *islice(self._awaited_ns, 1)])
        reach_ns = next_frame_ns - self._plan.threshold_ns
        self._decided_ns[message.topic] = max(self._decided_ns[message.topic], reach_ns)
        yield from self._release(message.topic)

    def add_frame(self, frame: MatchedFrame) -> Iterator[Message]:
        """Takes a synchronised frame, and yields the held messages that can now be stored."""
        stamps_ns = {self._plan.reference: frame.reference_stamp_ns, **frame.stamps_ns}
        self._newest_frame_ns = frame.reference_stamp_ns
        while self._awaited_ns and self._awaited_ns[0] <= self._newest_frame_ns:
            self._awaited_ns.popleft()
        for topic in self._held:
            stamp_ns = stamps_ns.get(topic)
            if stamp_ns is not None and frame.complete:
                self._wanted_ns[topic].add(stamp_ns)
            self._decided_ns[topic] = frame.reference_stamp_ns if stamp_ns is None else stamp_ns
            yield from self._release(topic)

    def release_all(self) -> Iterator[Message]:
        """Yields every message that is still held, at the end of a run. They are kept because the
        run may have ended before their synchronised frames were decided."""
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
