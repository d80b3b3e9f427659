"""Selects the blocks of an indexed bag that a time window needs, so that the rest is never read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_sync.bags.storage import Block, FileIndex, TopicMetadata
from carla_sync.messages.kinds import Kind, kind_of, ros2_name
from carla_sync.sync.clocks import SAME_CLOCK_NS

# This margin covers late messages, slow transforms, and the first messages, from which a sensor is
# recognised.
_MARGIN_NS = 5_000_000_000
# Transforms or intrinsics in no more blocks than this may be sent only when they change.
_FEW_BLOCKS = 32
CAMERA_LIDAR_KINDS = (Kind.IMAGE, Kind.CLOUD, Kind.PACKETS, Kind.VIDEO)


class Window(NamedTuple):
    """Holds the time range that --start and --end ask for. It counts from the first message of the
    reference topic, which is chosen only after the bag is opened."""

    start_ns: int
    end_ns: int | None
    # How much further apart than usual the messages of a frame may be.
    reach_ns: int = 0


def blocks_for(window: Window, indexes: Sequence[FileIndex]) -> list[list[Block]] | None:
    """Returns the blocks to read from each file. Returns None if the bag's times jump back, because
    they then do not show where the window lies."""
    blocks = [block for index in indexes for block in index.blocks]
    starts_ns = np.array([block.start_ns for block in blocks], float)
    ends_ns = np.array([block.end_ns for block in blocks], float)
    by_topic = _blocks_by_topic(indexes)
    if not blocks or any(_goes_back(starts_ns[numbers]) for numbers in by_topic.values()):
        return None
    margin_ns = _MARGIN_NS + window.reach_ns
    length_ns = np.inf if window.end_ns is None else window.end_ns
    kinds = {topic: kind_of(ros2_name(topic.type)) for topic in by_topic}
    spans_ns = set()
    for topic, numbers in by_topic.items():
        if kinds[topic] in (*CAMERA_LIDAR_KINDS, Kind.SAMPLE):
            first_ns, last_ns = starts_ns[numbers[0]], ends_ns[numbers[0]]
            spans_ns.add((first_ns, last_ns + _MARGIN_NS))
            spans_ns.add((first_ns + window.start_ns - margin_ns, last_ns + length_ns + margin_ns))
    in_span = np.zeros(len(blocks), bool)
    for from_ns, to_ns in spans_ns:
        in_span |= (ends_ns >= from_ns) & (starts_ns <= to_ns)
    wanted = in_span.copy()
    edges = np.flatnonzero(np.diff(in_span)) + 1
    for topic, numbers in by_topic.items():
        is_static = kinds[topic] is Kind.TRANSFORMS and "static" in topic.topic
        is_rare = kinds[topic] in (Kind.TRANSFORMS, Kind.INTRINSICS) and len(numbers) <= _FEW_BLOCKS
        if is_static or is_rare or kinds[topic] is Kind.VIDEO:
            wanted[numbers] = True
        else:  # its first and last, and its nearest on either side of each span
            after = np.searchsorted(numbers, edges)
            nearest = np.r_[0, after - 1, after, len(numbers) - 1]
            wanted[numbers[nearest.clip(0, len(numbers) - 1)]] = True
    by_file = np.split(wanted, np.cumsum([len(index.blocks) for index in indexes[:-1]], dtype=int))
    return [
        [index.blocks[number] for number in np.flatnonzero(chosen).tolist()]
        for index, chosen in zip(indexes, by_file, strict=True)
    ]


def _blocks_by_topic(indexes: Sequence[FileIndex]) -> dict[TopicMetadata, np.ndarray]:
    """Returns the numbers of the blocks that hold each topic, counted across all the files."""
    found: dict[TopicMetadata, list[int]] = defaultdict(list)
    before = 0
    for index in indexes:
        alike = defaultdict(list)
        for number, block in enumerate(index.blocks, before):
            alike[block.connections].append(number)
        before += len(index.blocks)
        for connection_ids, numbers in alike.items():
            for connection_id in index.connections.keys() & connection_ids:
                found[index.connections[connection_id]] += numbers
    return {topic: np.unique(numbers) for topic, numbers in found.items()}


def _goes_back(times_ns: np.ndarray) -> bool:
    return bool((np.diff(times_ns) < -SAME_CLOCK_NS).any())
