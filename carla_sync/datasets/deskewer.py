"""De-skews the clouds of a bag as it is unpacked."""

import threading
from collections import defaultdict
from dataclasses import replace

from carla_sync.datasets.bag_frames import BagFrames
from carla_sync.datasets.frame_tree import FrameTree
from carla_sync.datasets.projection import why_no_poses
from carla_sync.datasets.sweeps import Deskewing, SweepTally, load_sweep
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.decoding.types import Kind


class Deskewer:
    def __init__(self, frames: BagFrames, deskewing: Deskewing) -> None:
        self._frames, self._deskewing = frames, deskewing
        self._trees = {
            name: FrameTree(frames.static_transforms, frames.poses, stream.frame_id)
            for name, stream in frames.streams.items()
            if stream.kind is Kind.CLOUD
        }
        if not any(tree.track for tree in self._trees.values()):
            cause = next(map(why_no_poses, self._trees.values()), "there is no point cloud")
            raise BadInputError(f"Nothing can be de-skewed, as {cause}; leave out --deskew.")
        self._tallies: dict[str, SweepTally] = defaultdict(SweepTally)
        self._lock = threading.Lock()

    def apply(self, index: int, stream: str, points: Array) -> Array:
        """One frame's decoded cloud, with the same points in the same order. Safe on any thread."""
        capture = replace(self._frames[index].captures[stream], load=lambda: points)
        sweep = load_sweep(capture, self._trees[stream], self._deskewing)
        with self._lock:
            self._tallies[stream].add(sweep)
        return sweep.as_cloud().reshape(points.shape) if sweep.is_deskewed else points

    def notes(self) -> list[str]:
        return [note for name, tally in self._tallies.items() for note in tally.timing_notes(name)]
