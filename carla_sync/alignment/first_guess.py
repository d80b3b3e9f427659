"""Finds a camera's mount to within about a degree, with no initial guess or one that is far off.

Candidate mounts come from every orientation or, on a drive, from the orientations that visual
odometry and the LiDAR's trajectory agree on. Each is hill-climbed to a peak, which is a local
maximum of the edge score. Among so many, some fit well by chance. So the guess comes with the
probability that it is one of those, and the likelier that is, the better its refinement must score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import ndtr

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.camera_motion import Motion, match_motion
from carla_sync.alignment.camera_poses import (
    DELAY,
    TAPE_MEASURE_M,
    angle_deg,
    exposure_of,
    picture_of,
)
from carla_sync.alignment.orientations import (
    MOTION_MISS_DEG,
    PLACE_STEP_M,
    rough_mounts,
    searches_covered,
    separate,
)
from carla_sync.alignment.score import COARSE_DEG, SEARCH_DEG
from carla_sync.alignment.wide_score import (
    NEAR_THE_LIDAR,
    WIDE_DEG,
    Peak,
    Position,
    WideFrame,
    WideScore,
    features_all_round,
    level_from_lidar,
)
from carla_sync.dataset.lidars.sweeps import INTENSITY_FIELDS
from carla_sync.dataset.sources.frames import spread
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.runtime import in_order

# Probabilities that chance alone gives a peak as good as the best. Below the first, the
# refinement's own tests are enough. If the camera's position is searched too, chance fits are so
# common that above the second the peak counts for nothing, and its refinement must prove it alone.
_SIGNIFICANT, _DOUBTFUL = 0.01, 0.2
# The search uses this many frames. If that leaves a doubt, more of them judge its finalists.
_FRAMES, _MORE_FRAMES = 3, 9
# How many mounts are climbed, with and without the motion's help, and how many of them go on.
_FEW_MOUNTS, _MANY_MOUNTS, _FINALISTS = 40, 120, 12
# Peaks that lie further apart than this do not match the same things, and within this they are one.
_UNRELATED_DEG, _SAME_DEG = 5.0, 1.0
# A mount whose position was fitted too had this many more positions to choose from. A finalist's
# evidence is counted twice, by height and by breadth, and so this is too. To replace a position
# that was measured, the mount must then still be significantly likelier.
_MORE_POSITIONS = (NEAR_THE_LIDAR.deviation_m / TAPE_MEASURE_M) ** 3
_FREE_POSITION_NATS = math.log(_MORE_POSITIONS**2 / _SIGNIFICANT)

_Job = Callable[[], WideFrame]


class FirstGuess(NamedTuple):
    """Holds a rough mount from the search of all orientations, and the evidence for it."""

    # From the LiDAR to the lens.
    mount: Array
    # Whether the translation is the initial transform's. If not, the search found it.
    is_position_given: bool
    # The corrections that lead to the peaks nearby, and their heights as shares of this one's.
    nearby: Array
    nearby_heights: Array
    # The guess is the best of this many local searches.
    tries: float
    # The probability that chance gives one of them so good a peak.
    chance: float

    def tries_behind(self, correction: Array) -> float:
        """Returns how many local searches the tests of a refinement must allow for, if it ends at
        this correction. The guess's own evidence says nothing for another peak."""
        is_doubtful = self.chance > _DOUBTFUL and not self.is_position_given
        if is_doubtful or angle_deg(correction) >= _SAME_DEG:
            return self.tries
        return min(max(self.chance / _SIGNIFICANT, 1), self.tries)


def first_guess(paired: CameraFrames, start: Array | None) -> FirstGuess | None:
    """Searches all orientations for the camera's mount, and uses only the translation of `start`.
    Returns None if nothing is worth refining."""
    if (motion := match_motion(paired)) and (guess := _guess(paired, start, motion)):
        return guess
    return _guess(paired, start, None)


def _guess(paired: CameraFrames, start: Array | None, motion: Motion | None) -> FirstGuess | None:
    if (level := _level_of(paired)) is None:
        return None
    unused = _wide_frames(paired, level, motion.delay_s if motion else 0)
    if not (frames := _take(unused, _FRAMES)):
        return None
    given = []
    # People write a translation of zero when they have not measured it.
    if start is not None and start[:3, 3].any():
        # With a wrong rotation, the camera's place in the LiDAR's axes and the LiDAR's in the
        # camera's are no longer the same thing. Either may be the one that was measured.
        camera_m = transform_points(level, inverse(start)[None, :3, 3])[0]
        ends_m = (camera_m, np.zeros(3)), (level[:3, 3], start[:3, 3])
        given = [Position(point_m, at_m, TAPE_MEASURE_M) for point_m, at_m in ends_m]
    likely = motion.likely @ level[:3, :3].T if motion else None
    peaks = list(_peaks(frames, given, likely))
    guess = _best_of(_contenders(peaks, given), likely)
    if not guess or guess.chance > _SIGNIFICANT:
        peaks = [_repositioned(frames, peak) for peak in peaks]
        frames += _take(unused, _MORE_FRAMES - _FRAMES)
        peaks = [_finalist(frames, peak) for peak in peaks]
        guess = _best_of(_contenders(peaks, given), likely)
    return guess and guess._replace(mount=guess.mount @ level)


def _best_of(peaks: Sequence[Peak], likely: Array | None) -> FirstGuess | None:
    """Weighs the first of these peaks against the rest and against chance. The mount that it
    returns is from the LiDAR's level frame."""
    if not peaks or peaks[0].nats <= 0:  # nothing beats chance, as in a blank image
        return None
    best, rotations = peaks[0], np.array([peak.mount[:3, :3] for peak in peaks])
    unrelated = [peaks[i] for i in separate(rotations, _UNRELATED_DEG)]
    # On its side, an image meets other edges by chance, which say little about an upright one.
    alike = [peak.nats for peak in unrelated if _is_upright(peak) or not _is_upright(best)]
    is_given = best.position is not NEAR_THE_LIDAR
    tries = searches_covered(is_position_given=is_given)
    # A local search tries this many mounts that the blur tells apart.
    mounts = tries * (SEARCH_DEG / WIDE_DEG) ** 3
    # Either of two tests may show that the peak is not chance, so each counts for half.
    chance = min(2 * outlier_chance(alike), 2 * mounts * float(ndtr(-best.breadth)), 1)
    if likely is not None:
        if min(map(angle_deg, _rotations_from(best, likely))) <= MOTION_MISS_DEG:
            tries = math.ceil(len(likely) / (2 * SEARCH_DEG))
        elif chance > _SIGNIFICANT:  # a surer peak prevails, as traffic can mislead the odometry
            return None

    distinct = list(separate(rotations, _SAME_DEG))
    offsets = np.pad(_rotations_from(best, rotations[distinct]), ((0, 0), (0, 4)))
    shares = np.sqrt(np.clip([peaks[i].nats / best.nats for i in distinct], 0, 1))
    is_near = np.linalg.norm(offsets, axis=1) < math.radians(_UNRELATED_DEG)
    mount = best.mount.copy()
    if is_given:
        mount[:3, 3] -= best.position.error_m(mount)
    return FirstGuess(mount, is_given, offsets[is_near], shares[is_near], tries, chance)


def _is_upright(peak: Peak) -> bool:
    x, y = peak.mount[:2, 2]
    return bool(-y > abs(x))


def outlier_chance(nats: Sequence[float]) -> float:
    """Returns the probability that the best candidate leads the second by this much through chance
    alone. `nats` are the candidates' log-likelihoods, in descending order.

    The tail of chance is taken to be exponential. The gap below the i-th highest value, times i, is
    then exponential with one scale for every i, which the gaps after the first estimate.
    """
    gaps = -np.diff(nats[:_FINALISTS]) * np.arange(1, len(nats[:_FINALISTS]))
    if not (rest := gaps[1:].sum()):
        return 1.0
    return float((1 + gaps[0] / rest) ** (1 - len(gaps)))


def _rotations_from(peak: Peak, rotations: Array) -> Array:
    return Rotation.from_matrix(rotations @ peak.mount[:3, :3].T).as_rotvec()


def _level_of(paired: CameraFrames) -> Array | None:
    """Returns level_from_lidar, the transform to axes with z up, or None if no sweep loads."""
    for index in _in_turn(paired.indices):
        with suppress(BadInputError):
            return level_from_lidar(paired.projector.sweep(paired.frames[index]).xyz)
    return None


def _in_turn(indices: list[int]) -> list[int]:
    """Orders some frames so that the first few are spread over the drive, and so are the next. The
    ends of a drive have no poses to cover a delay, so they come last."""
    rounds = (spread(indices, 2 * count + 1)[1::2] for count in (_FRAMES, _MORE_FRAMES))
    return list(dict.fromkeys(chain(*rounds, spread(indices, _MORE_FRAMES))))


def _wide_frames(paired: CameraFrames, level: Array, delay_s: float) -> Iterator[_Job]:
    """Loads pairs of sweep and image, and yields for each the job that finds its edges."""
    projector = paired.projector
    for frame in (paired.frames[index] for index in _in_turn(paired.indices)):
        with suppress(BadInputError):
            exposure, sweep = exposure_of(projector, frame, paired.camera), projector.sweep(frame)
            view = exposure.view(delay_s * np.eye(7)[DELAY])
            picture = picture_of(projector, frame, paired.camera)
            moved = level @ np.linalg.solve(exposure.mount, view.camera_from_lidar)
            cloud = sweep.xyz, sweep.field(*INTENSITY_FIELDS), inverse(level)[:3, 3]
            yield partial(WideFrame, features_all_round(*cloud), moved, view.lens, picture)


def _take(jobs: Iterator[_Job], count: int) -> list[WideFrame]:
    return [frame for frame in in_order(islice(jobs, count)) if len(frame.xyz)]


def _peaks(
    frames: Sequence[WideFrame], given: Sequence[Position], likely: Array | None
) -> Iterator[Peak]:
    given_m = given[0].point_m if given else None
    count, rough = _MANY_MOUNTS if likely is None else _FEW_MOUNTS, list[Peak]()
    for mount in rough_mounts(frames, given_m, likely, count):
        near = (one for one in given if np.linalg.norm(one.error_m(mount)) < PLACE_STEP_M)
        rough += map(WideScore(frames, mount, WIDE_DEG).climb, (NEAR_THE_LIDAR, *near))
    for position in (NEAR_THE_LIDAR, *given):
        own = sorted((p for p in rough if p.position is position), key=lambda peak: -peak.nats)
        rotations = np.array([peak.mount[:3, :3] for peak in own])
        # The best are kept, and so are enough unrelated ones to show what chance can do.
        best = (islice(separate(rotations, deg), _FINALISTS) for deg in (_SAME_DEG, _UNRELATED_DEG))
        for index in sorted(set[int]().union(*best)):
            yield _finalist(frames, WideScore(frames, own[index].mount, COARSE_DEG).climb(position))


def _finalist(frames: Sequence[WideFrame], peak: Peak) -> Peak:
    """Climbs once more, to measure chance round the place where the last climb has ended, and
    credits the peak for the breadth of its support."""
    peak = WideScore(frames, peak.mount, COARSE_DEG).climb(peak.position)
    breadth = WideScore(frames, peak.mount, COARSE_DEG).breadth()
    return peak._replace(nats=peak.nats + breadth * abs(breadth) / 2, breadth=breadth)


def _repositioned(frames: Sequence[WideFrame], peak: Peak) -> Peak:
    """Climbs again from six positions around a peak whose position is free, and returns the best.
    A rotation nearly makes up for a wrong position, so a single climb often stops short."""
    if peak.position is not NEAR_THE_LIDAR:
        return peak
    wide, mounts = WideScore(frames, peak.mount, WIDE_DEG), [peak.mount]
    for step_m in PLACE_STEP_M / 2 * np.vstack([np.eye(3), -np.eye(3)]):
        camera_m = inverse(peak.mount)[:3, 3] + step_m
        mounts.append(wide.climb(Position(camera_m, np.zeros(3), TAPE_MEASURE_M)).mount)
    climbed = (WideScore(frames, mount, COARSE_DEG).climb(NEAR_THE_LIDAR) for mount in mounts)
    return max(climbed, key=lambda one: one.nats)


def _contenders(peaks: Sequence[Peak], given: Sequence[Position]) -> list[Peak]:
    """Returns the candidate mounts to choose among, the best first.

    These are the mounts that were fitted with the camera held near its given position. The mounts
    whose position was fitted too are returned instead if no position was given, or if the best of
    them is somewhere else and fits clearly better.
    """
    ranked = sorted(peaks, key=lambda peak: -peak.nats)
    free = [peak for peak in ranked if peak.position is NEAR_THE_LIDAR]
    placed = [peak for peak in ranked if peak.position is not NEAR_THE_LIDAR]
    if not placed or not free:
        return ranked
    is_elsewhere = np.linalg.norm((free[0].mount - placed[0].mount)[:3, 3]) > PLACE_STEP_M / 2
    return free if is_elsewhere and free[0].nats > placed[0].nats + _FREE_POSITION_NATS else placed
