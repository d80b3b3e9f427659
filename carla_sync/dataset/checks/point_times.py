"""Tests what a LiDAR's point times mean, by comparing its sweeps with the vehicle's motion.

The values cannot show that a cloud is already de-skewed, or that its times count from the start of
a sweep whose stamp marks the end. Each hypothesis is tried, and one that clearly fits is used. If
the meaning of the stamp stays unclear, the job is refused.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.checks.sensor import Sensor
from carla_sync.dataset.checks.sweep_pairs import LEVER_M, motion_between, size_m
from carla_sync.dataset.lidars.planes import thinned
from carla_sync.dataset.lidars.sweeps import Deskewing, load_sweep, time_ns_of
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.trajectories import NoPose, deskew
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.messages.point_times import (
    SHARE_OF_SWEEP,
    PointTimes,
    UnusablePointTimes,
    point_times,
)

_SAYS_DESKEWED = re.compile(r"de_?skew|undistort|(?<!un)(rectified|compensated|corrected)", re.I)
_CANDIDATES, _PAIRS = 40, 3
_AROUND_SWEEP_NS = (-120_000_000, 220_000_000)
_PAIR_NS, _LONGEST_PAIR_NS = 450_000_000, 2_500_000_000
# Hypotheses that differ by less than this are not worth testing.
_MIN_DIFFERENCE_M = 0.03
_LEAST_POINTS, _MOST_POINTS, _QUERIES = 1000, 40_000, 3000
# Another hypothesis is accepted if it leaves at most this share of the rings' blur, or if the
# shares by which it brings each pair's walls closer add up to this.
_BLUR_SHARE, _CLOSER = 1 / 3, 0.2
# The least error of a registration, and the usual error of scale of wheel odometry or a gyro.
_NOISE_RAD, _NOISE_M, _SCALE_ERROR = np.radians(0.02), 0.005, 0.01
# These are log-likelihood ratios between two hypotheses.
_CLEAR_LOG_RATIO, _WEAK_LOG_RATIO = 2.5, 1.0
# The fields of drivers that are known to count from the stamp: Ouster, Livox, Nebula, Velodyne.
_DRIVER_FIELDS = ({"t", "range"}, {"offset_time"}, {"time_stamp", "channel"}, {"time", "ring"})
# Instants that are spread over a sweep, as shares of its length.
_SWEEP = np.linspace(0.05, 0.95, 10)
_UNDECIDED = "undecided"
_VOXEL_M, _NEIGHBOURS, _FLAT_M, _OUTLIER_M = 0.15, 8, 0.03, 0.2

Pair = tuple[Capture, Capture]


def meaning_of_times(lidar: Sensor) -> Iterator[Finding]:
    """Checks whether a LiDAR's clouds are already de-skewed, and which instant of the sweep their
    stamps mark, and corrects the de-skewing options to suit."""
    stream, given, tree = lidar.stream, lidar.deskewing, lidar.tree
    is_open = given.enabled and not given.stamp_marks and not given.deskewed_to
    is_measured = stream.role is Role.LIDAR and not stream.is_simulated
    if not (is_open and is_measured and tree.track and tree.viewpoint == stream.frame_id):
        return
    marks, instant = _Hypotheses(lidar).test([c for c in lidar.sweeps if c.stamp_ns])
    if marks == _UNDECIDED:
        message = (
            f"The point times of {stream} count from the start of the sweep, but its stamp may "
            "mark the middle or the end, and the vehicle's motion does not show which. Specify "
            "which instant of the sweep the stamp marks."
        )
        yield error("stamp-convention", lidar.topic, message, Option("stamp_marks"))
        return
    lidar.deskewing = replace(given, stamp_marks=marks, deskewed_to=instant)
    if instant:
        message = (
            f"{stream} is already de-skewed, to its {instant}, so its point times are not applied "
            "again. To de-skew it anyway, specify which instant of the sweep its stamps mark."
        )
        yield warning("already-deskewed", lidar.topic, message, Option("stamp_marks"))
    elif marks:
        message = (
            f"The point times of {stream} count from the start of the sweep, but its sweeps fit "
            f"the vehicle's motion only if the stamp marks the {marks}, so that is assumed."
        )
        yield warning("stamp-convention", lidar.topic, message, Option("stamp_marks"))


class _Hypotheses:
    """Tests which instant a LiDAR's stamps mark, and whether its clouds are already de-skewed."""

    def __init__(self, lidar: Sensor) -> None:
        self.tree, self.frame_id = lidar.tree, lidar.stream.frame_id
        self._frames, self._stream, self._deskewing = lidar.frames, lidar.stream, lidar.deskewing

    def test(self, own: Sequence[Capture]) -> tuple[str | None, str | None]:
        """Returns two instants of the sweep. The first is the one that the header stamp marks, or
        None if the point times can be taken as they are. The second is the one that the clouds are
        already de-skewed to, or None if they are raw."""
        times = next(filter(None, map(self._times, own[:3])), None)
        if not times:
            return None, None
        sweep_ns = round((times.last_s - times.first_s) * 1e9)
        pairs = list(_pairs(own))
        fastest = _most_informative(pairs, [self._skew_m(first, sweep_ns) for first, _ in pairs])
        instant = self._by_rings(fastest[0][0]) if fastest else None
        if instant is None:
            instant = self._by_walls(fastest)
        if instant or (instant is None and _SAYS_DESKEWED.search(str(self._stream))):
            return None, instant or "stamp"
        if times.is_absolute or times.stamp_marks != "start":
            return None, None
        if not fastest:  # while the vehicle stands, all readings give the same points
            return None, None
        marks = self._stamp_marks(pairs, sweep_ns)
        return None if marks == "start" else marks, None

    def _times(self, capture: Capture) -> PointTimes | None:
        with suppress(BadInputError, UnusablePointTimes):
            cloud = capture.load().reshape(-1)
            return point_times(cloud, capture.stamp_ns or 0, self._deskewing.unit)
        return None

    def _skew_m(self, capture: Capture, sweep_ns: int) -> float:
        time_ns = time_ns_of(capture) or 0
        with suppress(NoPose, BadInputError):
            return size_m(motion_between(self.tree, time_ns, time_ns + sweep_ns))
        return 0.0

    def _change(self, pair: Pair, sweep_ns: int) -> Array:
        """Returns how much the motion between two sweeps, according to the poses, depends on
        whether their stamps mark the start or the end of a sweep. The result is the difference in
        yaw, multiplied by `LEVER_M`, and the difference in distance, both in metres."""
        with suppress(NoPose, BadInputError):
            before, after = (self._motion_by_poses(pair, (_SWEEP - by) * sweep_ns) for by in (1, 0))
            return abs(after - before) * (LEVER_M, 1)
        return np.zeros(2)

    def _motion_by_poses(self, pair: Pair, shifts_ns: Array) -> Array:
        """Returns the yaw and the distance between two sweeps according to the recorded poses. Each
        of `shifts_ns` is added to both stamps in turn, and the results are averaged."""
        times_ns = (np.rint(shifts_ns).astype(np.int64) + (time_ns_of(c) or 0) for c in pair)
        before, after = (self.tree.world_from(self.frame_id, ns) for ns in times_ns)
        return self._yaw_and_distance(np.linalg.solve(before, after), pair)

    def _yaw_and_distance(self, motions: Array, pair: Pair) -> Array:
        """Returns the mean yaw in radians and the mean distance in metres of N x 4 x 4 motions."""
        up = self.tree.mount(self.frame_id, self.tree.ego, time_ns_of(pair[0]) or 0)[:3, 2]
        sines = (motions - motions.transpose(0, 2, 1))[:, (2, 0, 1), (1, 2, 0)] / 2
        return np.array([(sines @ up).mean(), np.linalg.norm(motions[:, :3, 3], axis=1).mean()])

    def _by_rings(self, capture: Capture) -> str | None:
        """Detects de-skewing from the rings, since each beam of a raw sweep keeps one elevation.
        Returns the instant that the cloud is de-skewed to, "" if it is raw, or None if it is
        unclear."""
        with suppress(NoPose, BadInputError):
            sweep = load_sweep(capture, self.tree, replace(self._deskewing, deskewed_to="stamp"))
            if sweep.offsets_s is None or len(sweep.xyz) < _LEAST_POINTS:
                return None
            some = slice(None, None, len(sweep.xyz) // _MOST_POINTS | 1)
            xyz, offsets_s = sweep.xyz[some].astype(float), sweep.offsets_s[some]
            blurs = {}
            for name, at_s in (("stamp", 0), ("start", offsets_s.min()), ("end", offsets_s.max())):
                at_ns = (sweep.time_ns or 0) + round(float(at_s) * 1e9)
                blurs[name] = _blur(self._skewed(xyz, offsets_s - at_s, at_ns))
            least = min(blurs.values())
            if _blur(xyz) < _BLUR_SHARE * least:
                return ""
            if least < _BLUR_SHARE * _blur(xyz):
                return next(name for name, blur in blurs.items() if _BLUR_SHARE * blur <= least)
        return None

    def _skewed(self, xyz: Array, offsets_s: Array, time_ns: int) -> Array:
        (then,) = self.tree.world_from(self.frame_id, time_ns)

        def undone(times_ns: Array) -> Array:
            return np.linalg.inv(self.tree.world_from(self.frame_id, times_ns)) @ then

        return deskew(xyz, offsets_s, time_ns, undone)

    def _by_walls(self, pairs: Sequence[Pair]) -> str | None:
        """Detects whether clouds are already de-skewed, from how well the walls of two sweeps
        align. Returns the instant of the sweep that they are de-skewed to, "" if they are raw, or
        None if it is unclear."""
        readings = self._deskewing, replace(self._deskewing, deskewed_to="stamp")
        misfits_m = []
        for pair in pairs:
            with suppress(NoPose, BadInputError):
                loaded = [replace(capture, load=capture.load().view) for capture in pair]
                steady = self._steadied(pair)
                misfits_m.append([self._register(loaded, one, steady)[1] for one in readings])
        raw, still = np.reshape([m for m in misfits_m if np.isfinite(m).all()], (-1, 2)).T
        for verdict, own, other in (("", raw, still), ("stamp", still, raw)):
            if len(own) and (own < other).all() and (1 - own / other).sum() > _CLOSER:
                return verdict
        return None

    def _steadied(self, pair: Pair) -> TransformBuffer:
        """Returns a transform buffer in which the LiDAR's velocity is constant during each sweep.
        Poses that jitter would blur a de-skewed sweep, and so make it seem better left alone."""
        known_ns = self.tree.track.stamps_ns if self.tree.track else np.zeros(1, np.int64)
        times_ns = np.add.outer([time_ns_of(capture) or 0 for capture in pair], _AROUND_SWEEP_NS)
        times_ns = np.unique(times_ns.clip(known_ns.min(), known_ns.max()))
        poses = self.tree.world_from(self.frame_id, times_ns)
        tree = TransformBuffer([], [], self.frame_id)
        tree.follow(PoseTrack.of("", self.frame_id, "", times_ns, poses))
        return tree

    def _stamp_marks(self, pairs: Sequence[Pair], sweep_ns: int) -> str:
        """Finds which instant of a sweep its stamp marks, by comparing the motion between sweeps
        with the poses. In steady motion every hypothesis fits, and the start is assumed."""
        turns_m, shifts_m = zip(*(self._change(pair, sweep_ns) for pair in pairs), strict=True)
        telling = [
            *_most_informative(pairs, turns_m, 2 * _PAIRS),
            *_most_informative(pairs, shifts_m, 2 * _PAIRS),
        ]
        costs = self._costs({id(pair): pair for pair in telling}.values(), sweep_ns)
        if costs is None:
            return _UNDECIDED if self._arrives_early(sweep_ns) else "start"
        best, second = np.argsort(costs)[:2]
        if costs[second] - costs[best] > _CLEAR_LOG_RATIO:
            return list(SHARE_OF_SWEEP)[best]
        is_contradicted = costs[0] - costs[best] > _WEAK_LOG_RATIO or self._arrives_early(sweep_ns)
        return (
            "start"
            if self._is_from_known_driver(telling[0][0]) and not is_contradicted
            else _UNDECIDED
        )

    def _costs(self, pairs: Iterable[Pair], sweep_ns: int) -> Array | None:
        """Returns the negative log-likelihood that the stamps mark the start, the middle or the end
        of a sweep, or None if no pair of sweeps can be registered. Heading and distance count
        separately, since poses often have only one of them right."""
        found = []
        for pair in pairs:
            with suppress(NoPose, BadInputError):
                registered, misfit_m = self._register(pair, self._deskewing, self.tree)
                if np.isfinite(misfit_m):
                    found.append(self._motions(pair, registered, sweep_ns))
        if not found:
            return None
        # Each is indexed by rotation or distance, then by hypothesis, then by pair.
        values = np.transpose(found, (2, 1, 0))
        measured, errors = values[:, :1], values[:, 1:] - values[:, :1]
        # Each hypothesis gets the scale error that suits it best, and pays for it in likelihood.
        sigmas = np.linspace(-4, 4, 33)[:, None, None]
        errors = errors - _SCALE_ERROR * sigmas[..., None] * measured
        variances = (errors**2).mean(axis=3) + np.square([[_NOISE_RAD], [_NOISE_M]])
        return (len(found) * np.log(variances) + sigmas**2).min(axis=0).sum(axis=0) / 2

    def _motions(self, pair: Pair, registered: Array, sweep_ns: int) -> Array:
        """Returns rows of the yaw and the distance between two sweeps: first from registering the
        clouds, and then from the poses, for stamps that mark the start, the middle or the end of a
        sweep. All are averaged over a sweep. Otherwise the pose noise at the stamps, which
        de-skewing copies into the clouds, would favour the start."""
        claims = [
            self._motion_by_poses(pair, (_SWEEP - by) * sweep_ns) for by in SHARE_OF_SWEEP.values()
        ]
        measured = self._yaw_and_distance(registered[None], pair)
        measured += claims[0] - self._motion_by_poses(pair, np.zeros(1))
        return np.array([measured, *claims])

    def _is_from_known_driver(self, capture: Capture) -> bool:
        with suppress(BadInputError):
            names = set(capture.load().dtype.names or ())
            return any(fields <= names for fields in _DRIVER_FIELDS)
        return False

    def _arrives_early(self, sweep_ns: int) -> bool:
        """Says whether the clouds were received before a sweep that starts at their stamp could
        end. Delays with no jitter do not count, because they show that a converter made the receive
        times up."""
        if not isinstance(self._frames, BagFrames):
            return False
        topic = self._frames.bag.topics[self._stream.topic]
        delays_ns = topic.receive_ns - topic.timing.stamps_ns - self._stream.offset_ns
        low_ns, high_ns = np.percentile(delays_ns, (25, 75))
        return bool(high_ns - low_ns > 10_000 and low_ns > 0 and high_ns < sweep_ns / 2)

    def _register(
        self, pair: Sequence[Capture], reading: Deskewing, tree: TransformBuffer
    ) -> tuple[Array, float]:
        """Registers the second sweep to the first. Returns the transform, and the mean distance
        between their walls, or NaN if there are too few. The poses are only the initial guess,
        since their errors would hide the effect that is tested."""
        import small_gicp

        first, second = (load_sweep(capture, tree, reading) for capture in pair)
        motion = motion_between(self.tree, first.time_ns or 0, second.time_ns or 0)
        target, source = (thinned(one.xyz, _VOXEL_M).astype(float) for one in (first, second))
        is_deskewed = first.is_deskewed and second.is_deskewed
        if not is_deskewed or min(len(target), len(source)) < _LEAST_POINTS:
            return motion, np.nan
        motion = small_gicp.align(
            target, source, motion, downsampling_resolution=2 * _VOXEL_M
        ).T_target_source
        up = self.tree.world_from(self.frame_id, first.time_ns or 0)[0, 2, :3]
        return motion, _off_walls_m(transform_points(motion, source), target, up)


def _pairs(captures: Sequence[Capture]) -> Iterator[Pair]:
    """Yields pairs of sweeps about half a second apart, which see the same objects at different
    moments of the sweep."""
    stamps_ns = np.array([capture.stamp_ns for capture in captures])
    for at in np.unique(np.linspace(0, len(captures) - 1, _CANDIDATES).astype(int)):
        later_ns = stamps_ns[at:] - stamps_ns[at]
        after = int(np.append(later_ns[:-1] >= _PAIR_NS, True).argmax())
        if _PAIR_NS / 2 <= later_ns[after] <= _LONGEST_PAIR_NS or len(captures) == 1:
            yield captures[at], captures[at + after]


def _most_informative(
    pairs: Sequence[Pair], sizes_m: Sequence[float], count: int = _PAIRS
) -> list[Pair]:
    order = np.argsort(-np.round(sizes_m, 2), kind="stable")[:count]
    return [pairs[at] for at in order if sizes_m[at] > _MIN_DIFFERENCE_M]


def _blur(xyz: Array) -> float:
    """Returns how far apart in elevation the points of one beam lie, in radians."""
    elevations = np.sort(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))
    lag = len(elevations) // _LEAST_POINTS + 1
    return float(np.median(elevations[lag:] - elevations[:-lag])) + 1e-7


def _off_walls_m(points: Array, surfaces: Array, up: Array) -> float:
    """Returns the mean distance of one sweep's points from the walls in another sweep. The road is
    left out, since an error in horizontal motion does not move points off it."""
    from scipy.spatial import cKDTree

    points = points[:: len(points) // _QUERIES + 1]
    apart_m, nearest = cKDTree(surfaces).query(points, _NEIGHBOURS)
    patches = surfaces[nearest]
    centres = patches.mean(axis=1)
    spread = patches - centres[:, None]
    variances, axes = np.linalg.eigh(spread.transpose(0, 2, 1) @ spread / _NEIGHBOURS)
    is_flat = (variances[:, 0] < _FLAT_M**2) & (variances[:, 1] > (2 * _FLAT_M) ** 2)
    is_near = apart_m[:, 0] < 2 * _OUTLIER_M
    walls = is_flat & is_near & (abs(axes[:, :, 0] @ up) < 0.5)
    off_m = abs(((points - centres) * axes[:, :, 0]).sum(axis=1))[walls]
    return float(off_m.clip(max=_OUTLIER_M).mean()) + 1e-3 if len(off_m) >= 30 else np.nan
