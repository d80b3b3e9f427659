"""Numbers a folder's files as messages, and picks the frames that the `start`, `end` and `every`
options keep."""

from collections.abc import Mapping, Sequence

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.matching import OUTSIDE_WINDOW, REASONS, SKIPPED_BY_EVERY
from carla_sync.dataset.matching_options import Matching
from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.results import Ledger
from carla_sync.sync.clocks import Times
from carla_sync.sync.synchroniser import NO_MATCH


class FolderTimeline:
    """Holds the times of one stream's messages in a folder. `unpack` writes a slow sensor's message
    once for each frame that it is paired with, but here it counts once."""

    def __init__(
        self,
        stream: Stream,
        by_frame: Sequence[str | None],
        stamps_ns: Mapping[str, int],
        unpaired: int,
        *,
        is_reference: bool,
    ) -> None:
        """Numbers the messages. `by_frame` names the stream's file in each frame, and `unpaired`
        counts its files that are in no frame."""
        self.stream, self.has_stamps = stream, bool(stamps_ns)
        # By message, the name of its file.
        self.names: list[str] = []
        # By frame, the number of its message.
        self.numbers = np.full(len(by_frame), NO_MATCH)
        last_ns = None
        for index, name in enumerate(by_frame):
            if name is not None:
                if is_reference or last_ns is None or stamps_ns.get(name) != last_ns:
                    self.names.append(name)
                self.numbers[index], last_ns = len(self.names) - 1, stamps_ns.get(name)
        self.stamps_ns: Times = np.array([stamps_ns.get(name, 0) for name in self.names], np.int64)
        self.keys_ns: Times = self.stamps_ns + stream.offset_ns
        # A clock that jumps back adds no time.
        steps_ns = np.diff(self.keys_ns, prepend=0)
        self.arrival_ns: Times = np.append(steps_ns[:1], steps_ns[1:].clip(min=0)).cumsum()
        self.ledger = Ledger(len(self.names) + unpaired, REASONS)


def choose_frames(timelines: Sequence[FolderTimeline], matching: Matching) -> Times:
    """Returns the frames that the time window and `every` keep, and records why the others are left
    out. The first timeline is the reference sensor's."""
    reference = timelines[0]
    bounds = Option("start_ns"), Option("end_ns")
    if matching.window and not reference.has_stamps:
        sentence = (
            f"{reference.stream} has no stamps, so a start or end time cannot be applied; leave "
            "those options out."
        )
        raise BadInputError(sentence, *bounds)
    elapsed_ns = reference.arrival_ns - reference.arrival_ns[0]
    in_window = matching.in_window(elapsed_ns)
    if not in_window.any():
        raise CarlaSyncError(
            f"No frame lies in the time window; {reference.stream} lasts "
            f"{elapsed_ns[-1] / 1e9:.3f} s, so change the window's start or end.",
            *bounds,
        )
    kept = np.flatnonzero(in_window)[:: matching.every]
    skipped = np.setdiff1d(np.flatnonzero(in_window), kept)
    for reason, frames in ((OUTSIDE_WINDOW, ~in_window), (SKIPPED_BY_EVERY, skipped)):
        for line in timelines:
            numbers = line.numbers[frames]
            line.ledger.leave_out(numbers[numbers != NO_MATCH], reason)
    return kept
