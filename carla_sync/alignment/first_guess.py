"""Finds a camera's mount to within about a degree, with no initial guess or one that is far off.

Candidate mounts come from every orientation or, on a drive, from the orientations that visual
odometry and the LiDAR's trajectory agree on. Each is hill-climbed to a peak, which is a local
maximum of the edge score. Among so many, some fit well by chance. So the best is believed only if
it is an outlier among the rest, or if after refinement it scores higher than chance would in that
many tries.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.camera_motion import Motion, match_motion
from carla_sync.alignment.camera_poses import DELAY, TAPE_MEASURE_M, exposure_of, picture_of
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

# Probabilities that chance alone gives the best peak its lead. Below the first, the refinement's
# own tests are enough. Otherwise they must allow for every mount that was tried. If the camera's
# position is searched too, chance fits are so common that the probability must at least be below
# the second.
_OUTLIER, _DOUBTFUL = 0.01, 0.2
_FRAMES = 3
# How many mounts are climbed, with and without the motion's help, and how many of them go on.
_FEW_MOUNTS, _MANY_MOUNTS, _FINALISTS = 40, 120, 12
# Peaks that lie further apart than this do not match the same things, and within this they are one.
_UNRELATED_DEG, _SAME_DEG = 5.0, 1.0
# A mount whose position was fitted too must be this much likelier than one at the given position,
# as it had that many more positions to choose from.
_FREE_POSITION_NATS = 3 * math.log(NEAR_THE_LIDAR.deviation_m / TAPE_MEASURE_M)


class FirstGuess(NamedTuple):
    """Holds a rough mount from the search of all orientations, and the evidence for it."""

    # From the LiDAR to the lens.
    mount: Array
    # Whether the translation is the initial transform's. If not, the search found it.
    is_position_given: bool
    # The corrections that lead to the peaks nearby, and their heights as shares of this one's.
    nearby: Array
    nearby_heights: Array
    # The guess is the best of this many local searches. The test for an outlier already allows for
    # that.
    tries: float
    is_outlier: bool


def first_guess(paired: CameraFrames, start: Array | None) -> FirstGuess | None:
    """Searches all orientations for the camera's mount, and uses only the translation of `start`.
    Returns None if nothing is worth refining."""
    if (motion := match_motion(paired)) and (guess := _guess(paired, start, motion)):
        return guess
    return _guess(paired, start, None)


def _guess(paired: CameraFrames, start: Array | None, motion: Motion | None) -> FirstGuess | None:
    level, frames = _wide_frames(paired, motion.delay_s if motion else 0)
    if not frames:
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
    peaks = _contenders(_peaks(frames, given, likely), given)
    if not peaks or peaks[0].nats <= 0:  # nothing beats chance, as in a blank image
        return None
    best, rotations = peaks[0], np.array([peak.mount[:3, :3] for peak in peaks])
    chance = outlier_chance([peaks[i].nats for i in separate(rotations, _UNRELATED_DEG)])
    is_given = best.position is not NEAR_THE_LIDAR
    tries = searches_covered(is_position_given=is_given)
    if likely is not None:
        tries = math.ceil(len(likely) / (2 * SEARCH_DEG))
        if (
            np.degrees(np.linalg.norm(_rotations_from(best, likely), axis=1).min())
            > MOTION_MISS_DEG
        ):
            return None
        chance *= MOTION_MISS_DEG / 180  # that a wrong peak has the heading that the motion shows
    if chance > _DOUBTFUL and not is_given:
        return None

    distinct = list(separate(rotations, _SAME_DEG))
    offsets = np.pad(_rotations_from(best, rotations[distinct]), ((0, 0), (0, 4)))
    shares = np.sqrt(np.clip([peaks[i].nats / best.nats for i in distinct], 0, 1))
    is_near = np.linalg.norm(offsets, axis=1) < math.radians(_UNRELATED_DEG)
    mount = best.mount.copy()
    if is_given:
        mount[:3, 3] -= best.position.error_m(mount)
    return FirstGuess(
        mount @ level, is_given, offsets[is_near], shares[is_near], tries, chance < _OUTLIER
    )


def outlier_chance(nats: Sequence[float]) -> float:
    """Returns the probability that the best candidate leads the second by this much through chance
    alone. `nats` are the candidates' log-likelihoods, in descending order.

    The tail of chance is taken to be exponential. The gap below the i-th highest value, times i, is
    then exponential with one scale for every i, which the gaps after the first estimate.
    """
    gaps = -np.diff(nats[:_FINALISTS]) * np.arange(1, len(nats[:_FINALISTS]))
    if len(gaps) < 2:
        return _DOUBTFUL  # one or two peaks drew every climb, so their height must decide
    if not (rest := gaps[1:].sum()):
        return 1.0
    return float((1 + gaps[0] / rest) ** (1 - len(gaps)))


def _rotations_from(peak: Peak, rotations: Array) -> Array:
    return Rotation.from_matrix(rotations @ peak.mount[:3, :3].T).as_rotvec()


def _wide_frames(paired: CameraFrames, delay_s: float) -> tuple[Array, list[WideFrame]]:
    """Returns level_from_lidar, the transform to axes with z up, and a few pairs of sweep and image
    that load and show edges."""
    projector, level = paired.projector, None

    def jobs() -> Iterator[partial[WideFrame]]:
        nonlocal level
        # The ends of a drive have no poses to cover a delay, so they come last.
        indices = spread(paired.indices, 2 * _FRAMES + 1)
        for index in indices[1::2] + indices[::2]:
            with suppress(BadInputError):
                frame = paired.frames[index]
                exposure, sweep = (
                    exposure_of(projector, frame, paired.camera),
                    projector.sweep(frame),
                )
                view = exposure.view(delay_s * np.eye(7)[DELAY])
                picture = picture_of(projector, frame, paired.camera)
                level = level_from_lidar(sweep.xyz) if level is None else level
                moved = level @ np.linalg.solve(exposure.mount, view.camera_from_lidar)
                cloud = sweep.xyz, sweep.field(*INTENSITY_FIELDS), inverse(level)[:3, 3]
                yield partial(WideFrame, features_all_round(*cloud), moved, view.lens, picture)

    frames = [frame for frame in in_order(islice(jobs(), _FRAMES)) if len(frame.xyz)]
    return np.eye(4) if level is None else level, frames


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
            # The second climb measures chance round the place where the first has ended.
            mount = WideScore(frames, own[index].mount, COARSE_DEG).climb(position).mount
            yield WideScore(frames, mount, COARSE_DEG).climb(position)


def _contenders(peaks: Iterator[Peak], given: Sequence[Position]) -> list[Peak]:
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
