"""Where each message and box of one bag went."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.matching import Fate
from carla_sync.dataset.source import source_warnings
from carla_sync.dataset.sweeps import SweepTally

EXPORTED = "exported"
_UNWANTED = "not_in_this_format"


class Ledger:
    def __init__(self, frames: BagFrames) -> None:
        self._frames = frames
        names = np.array([fate.name.lower() for fate in Fate], object)
        # By stream, then by message.
        self._fates = {name: names[track.fates] for name, track in frames.tracks.items()}
        self._wanted: set[str] = set()
        self.sweeps: dict[str, SweepTally] = defaultdict(SweepTally)
        self.boxes: Counter[str] = Counter()
        self.notes: list[str] = []
        # By stream, the first.
        self.problems: dict[str, str] = {}
        self.extra: dict[str, Any] = {}

    def mark(self, stream: str, number: int, fate: str, problem: object = None) -> None:
        """A message that is in the output once stays so."""
        self._wanted.add(stream)
        if self._fates[stream][number] != EXPORTED:
            self._fates[stream][number] = fate
        if problem:
            self.problems.setdefault(stream, str(problem))

    def mark_frame(self, index: int, streams: Iterable[str], fate: str) -> None:
        messages = self._frames.messages(index)
        for stream in messages.keys() & set(streams):
            self.mark(stream, messages[stream], fate)

    def figures(self) -> dict[str, Any]:
        topics = {}
        for name, fates in self._fates.items():
            counts = Counter(fates.tolist() if name in self._wanted else {_UNWANTED: len(fates)})
            topics[self._frames.streams[name].topic] = {
                "messages": len(fates),
                EXPORTED: counts.pop(EXPORTED, 0),
                "left_out": dict(counts),
            }
        boxes = dict(self.boxes)
        sweeps = [note for name, tally in self.sweeps.items() for note in tally.notes(name)]
        return {
            **self.extra,
            "topics": topics,
            "not_selected": {
                n: len(t) for n, t in self._frames.bag.topics.items() if n not in topics
            },
            "boxes": {EXPORTED: boxes.pop(EXPORTED, 0), "left_out": boxes},
            "notes": [*self.notes, *sweeps],
            "warnings": [*source_warnings(self._frames), *self.problems.values()],
        }
