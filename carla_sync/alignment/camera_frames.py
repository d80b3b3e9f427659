"""Chooses and loads frames of one camera in a bag or folder, and judges its calibration on them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from carla_sync.alignment.camera_poses import DELAY, TAPE_MEASURE_M, exposure_of, picture_of
from carla_sync.alignment.edge_features import Neighbour
from carla_sync.alignment.fitting import MAX_DELAY_S
from carla_sync.alignment.score import Observation
from carla_sync.alignment.search import spin_period_s
from carla_sync.alignment.verdict import (
    EXTRINSICS,
    Judgement,
    has_edges,
    is_aligned,
    judge,
    rules_out_faults,
)
from carla_sync.dataset.cameras.projection import Projector
from carla_sync.dataset.lidars.sweeps import Sweep, time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, spread
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.runtime import Progress, in_order

JUDGED_FRAMES = 24
_FIRST_FRAMES, _MISTAKE_FRAMES = 8, 4
# A frame is suspect if the calibration keeps less than this share of its best score.
_KEPT_SHARE = 0.85
# A neighbouring sweep must be this near in time. From further along the road, the LiDAR sees the
# outlines of round things in other places.
_NEIGHBOUR_NS = 250_000_000
# The two usual mistakes in a transform put the points too far off for any search.
_MISTAKES: dict[str, Callable[[Array], Array]] = {
    "The transform fits when inverted: it was given from camera to LiDAR.": inverse,
    "The transform fits when converted from x forward to the optical frame, with z forward.": (
        lambda mount: inverse(BODY_FROM_OPTICAL) @ mount
    ),
}


def is_suspect(observation: Observation) -> bool:
    """Says whether some other rotation suits a frame clearly better than the calibration does."""
    scores = observation.grid_scores
    return bool(scores[0] < _KEPT_SHARE * scores.max())


def _evenly_in_time(indices: list[int], count: int) -> list[int]:
    """Picks frames with gaps as equal as possible. The frames that were chosen for the vehicle's
    speed crowd together in time, so taking every third one could leave a long stretch unseen."""
    picked: set[int] = set()
    for target in np.linspace(indices[0], indices[-1], count):
        picked.add(min((abs(i - target), i) for i in indices if i not in picked)[1])
    return sorted(picked)


class CameraFrames:
    """Loads one camera's frames and judges its calibration. A frame is named by its index."""

    def __init__(self, frames: AlignedFrames, projector: Projector, camera: str) -> None:
        self.frames, self.projector, self.camera = frames, projector, camera
        self.indices = [index for index, frame in enumerate(frames) if camera in frame.captures]
        # How well the translation of the projector's mount is known.
        self.position_deviation_m = TAPE_MEASURE_M
        # The error of the first frame that could not be loaded.
        self.problem: BadInputError | None = None

    def keep_near(self, times_ns: Array) -> None:
        """Keeps only the frames near these times. It is used when the vehicle's poses cover only
        parts of the drive."""
        captures = (self.frames[i].captures[self.projector.lidar.name] for i in self.indices)
        gaps_ns = np.array([abs(times_ns - (time_ns_of(c) or 0)).min() for c in captures])
        self.indices = np.compress(gaps_ns < _NEIGHBOUR_NS, self.indices).tolist() or self.indices

    def judge(
        self,
        count: int = JUDGED_FRAMES,
        on_progress: Progress = lambda _: None,
        *,
        may_stop_early: bool = False,
    ) -> tuple[Judgement, dict[int, Observation]]:
        """Returns the verdict on the calibration, and the frames that it rests on. With
        `may_stop_early`, it stops after the first few frames if each fits the calibration and
        together they rule out every fault."""
        chosen = self._choose(count)
        may_stop_early &= len(chosen) > _FIRST_FRAMES
        first = _evenly_in_time(chosen, _FIRST_FRAMES) if may_stop_early else []
        observations = self.observe(first, with_neighbours=True)
        agreeing = [one for one in observations.values() if not is_suspect(one)]
        if len(agreeing) == _FIRST_FRAMES and rules_out_faults(judgement := judge(agreeing)):
            return judgement, observations
        others = [index for index in chosen if index not in first]
        observations |= self.observe(others, on_progress=on_progress, with_neighbours=True)
        observations = {index: observations[index] for index in chosen if index in observations}
        judgement = judge(list(observations.values()))
        if (found := judgement.search) and found.is_clear and found.has_delay:
            period_s = spin_period_s([*observations.values()], found)
            delay_ns = round(found.best.correction[DELAY] * 1e9)
            # A sweep from further along the road sees other outlines than the image does.
            is_mispaired = 2 * sum(self._sweep_for(i, delay_ns) != i for i in chosen) > len(chosen)
            if is_mispaired:
                observations = self.observe(chosen, with_neighbours=True, delay_ns=delay_ns)
            if period_s:
                observations = {i: one.deskewed(period_s) for i, one in observations.items()}
            if is_mispaired or period_s:
                judgement = judge(list(observations.values()))
        if not judgement.is_clear:
            for reason, undo in _MISTAKES.items():
                undone = self.observe(spread(chosen, _MISTAKE_FRAMES), undo)
                if is_aligned(list(undone.values())):
                    return Judgement(EXTRINSICS, reason, is_moved=True, undo=undo), observations
        return judgement, observations

    def observe(
        self,
        indices: Iterable[int],
        remount: Callable[[Array], Array] = lambda mount: mount,
        on_progress: Progress = lambda _: None,
        *,
        with_neighbours: bool = False,
        delay_ns: int | None = None,
    ) -> dict[int, Observation]:
        """Loads these frames, and returns those that are readable and show edges. If `delay_ns` is
        given, it is added to each image's time before the nearest sweep is chosen."""
        wanted, loaded = list(indices), []

        def jobs() -> Iterator[Callable[[], Observation]]:
            for done, index in enumerate(wanted):
                on_progress(done / len(wanted))
                nearest = index if delay_ns is None else self._sweep_for(index, delay_ns)
                frame = self._with_sweep_of(index, nearest)
                try:
                    exposure = exposure_of(self.projector, frame, self.camera)
                    sweep = self.projector.sweep(frame)
                    picture = picture_of(self.projector, frame, self.camera)
                except BadInputError as error:
                    self.problem = self.problem or error
                    continue
                loaded.append(index)
                mount, deviation_m = remount(exposure.mount), self.position_deviation_m
                exposure = replace(exposure, mount=mount, position_deviation_m=deviation_m)
                neighbours = list(self._neighbours(nearest, sweep)) if with_neighbours else []
                yield partial(Observation, exposure, sweep, picture, neighbours=neighbours)

        found = list(in_order(jobs()))
        return {index: one for index, one in zip(loaded, found, strict=True) if has_edges(one)}

    def _sweep_for(self, index: int, delay_ns: int) -> int:
        """Returns the index of the frame whose sweep is nearest in time to this frame's image,
        after `delay_ns` is added to the image's time."""
        image_ns = (time_ns_of(self.frames[index].captures[self.camera]) or 0) + delay_ns

        def gap_ns(other: int) -> int:
            sweep = self.frames[other].captures[self.projector.lidar.name]
            return abs((time_ns_of(sweep) or 0) - image_ns)

        while True:
            around = (i for i in (index, index - 1, index + 1) if 0 <= i < len(self.frames))
            if (nearer := min(around, key=gap_ns)) == index:
                return index
            index = nearer

    def _with_sweep_of(self, index: int, other: int) -> AlignedFrame:
        frame, lidar = self.frames[index], self.projector.lidar.name
        return replace(
            frame, captures={**frame.captures, lidar: self.frames[other].captures[lidar]}
        )

    def _neighbours(self, index: int, sweep: Sweep) -> Iterator[Neighbour]:
        lidar, own_ns = self.projector.lidar, sweep.time_ns or 0
        for frame in (self.frames[i] for i in (index - 1, index + 1) if 0 <= i < len(self.frames)):
            time_ns = time_ns_of(frame.captures[lidar.name]) or 0
            if 0 < abs(time_ns - own_ns) <= _NEIGHBOUR_NS:
                with suppress(BadInputError, NoPose):
                    own, other = self.projector.tree.world_from(lidar.frame_id, [own_ns, time_ns])
                    yield Neighbour(self.projector.sweep(frame), inverse(own) @ other)

    def _choose(self, count: int) -> list[int]:
        """Chooses the frames to judge: half spread over the drive and half over the vehicle's
        speeds.

        A wrong time offset shows more at speed and a wrong mount does not, so a range of speeds
        tells them apart. If most frames have poses for every delay that is searched, only those are
        used.
        """
        candidates, speeds_m_s = spread(self.indices, 4 * count), {}
        delays = np.outer((-MAX_DELAY_S, MAX_DELAY_S), np.eye(7)[-1])
        for index in candidates:
            with suppress(BadInputError):
                exposure = exposure_of(self.projector, self.frames[index], self.camera)
                if exposure.velocity and not any(exposure.view(d).uncompensated for d in delays):
                    speeds_m_s[index] = exposure.velocity.speed_m_s
        if 2 * len(speeds_m_s) <= len(candidates):
            return spread(candidates, count)
        chosen = set(spread(list(speeds_m_s), count // 2))
        slowest, fastest = min(speeds_m_s.values()), max(speeds_m_s.values())
        for speed in np.linspace(slowest, fastest, min(count, len(speeds_m_s)) - len(chosen)):
            others = {i: abs(own - speed) for i, own in speeds_m_s.items() if i not in chosen}
            chosen.add(min(others, key=others.__getitem__))
        return sorted(chosen)
