"""Measures a LiDAR's or radar's clouds: size, range, invalid points, sweep and point times."""

from collections.abc import Iterator, Mapping

import numpy as np

from carla_sync.dataset.catalogue import RING_FIELDS, Catalogue, Role, Stream
from carla_sync.dataset.checks.findings import Finding, error, info, warning
from carla_sync.geometry.transforms import Array
from carla_sync.inspection.report import Percentiles, PointCounts, TopicReport
from carla_sync.inspection.value_statistics import ValueStatistics
from carla_sync.messages.cdr import Payload
from carla_sync.messages.clouds import Cloud, decode_cloud
from carla_sync.messages.point_times import UnusablePointTimes, no_point_times, point_times

_FURTHEST_M = 2000
_CLASS_FIELDS = ("class_id", "ObjTag", "object_tag", "label")
_MIN_FOR_SWEEP = 100
_SECTOR_DEG = 10


class CloudStatistics(ValueStatistics):
    """Collects the statistics of one point cloud topic, and reports its problems."""

    def __init__(self, catalogue: Catalogue, stream: Stream, report: TopicReport) -> None:
        super().__init__(catalogue, stream, report)
        self._is_simulated = catalogue.is_simulated
        # Sweeps that come in parts have a finding of their own, from the list of checks.
        self._is_whole = _has_whole_sweeps(catalogue, stream) or catalogue.partial_sweeps(stream)
        self._is_radar = stream.role is Role.RADAR
        self._sizes: list[int] = []
        self._invalid = self._no_return = self._channels = 0
        self._ranges_m: list[Array] = []
        self._sweeps_deg: list[float] = []
        self._sectors = np.zeros(360 // _SECTOR_DEG, bool)
        self._no_times = no_point_times(stream.topic, stream.frame_id)
        self._times: str | None = None
        self._times_problem: str | None = None

    def _add(self, payload: Payload, stamp_ns: int, in_depth: bool) -> None:
        cloud = decode_cloud(payload)
        points = cloud.points.reshape(-1)
        columns = {name: np.ascontiguousarray(points[name]) for name in points.dtype.names or ()}
        self._sizes.append(len(points))
        for name, column in columns.items():
            self._ranges[name].add(column)
        if not all(axis in columns and columns[axis].ndim == 1 for axis in "xyz"):
            return
        returns = self._returns(cloud, columns)
        if not self._is_radar and len(returns) >= _MIN_FOR_SWEEP:
            self._add_sweep(*(columns[axis][_subsample(returns)] for axis in "xy"))
        if in_depth and len(returns):
            self._add_details(columns, returns)
            try:
                if times := point_times(points, stamp_ns):
                    self._times = times.describe()
            except UnusablePointTimes as problem:
                self._times_problem = str(problem)

    def finish(self) -> Iterator[Finding]:
        yield from super().finish()
        report, sizes = self.report, self._sizes
        if not sizes:
            return
        report.points = PointCounts(min=min(sizes), mean=sum(sizes) / len(sizes), max=max(sizes))
        report.no_return_share = round(self._no_return / max(sum(sizes), 1), 6)
        if self._ranges_m:
            report.range_m = Percentiles.of(np.concatenate(self._ranges_m).astype(float))
        if not self._is_radar:
            report.channels = self._channels or None
            report.sweep_deg = round(np.median(self._sweeps_deg)) if self._sweeps_deg else None
            absent = "no point times" if self._is_simulated else self._no_times
            report.point_times = self._times or self._times_problem or absent
        yield from self._findings()

    def _findings(self) -> Iterator[Finding]:
        if self._no_return == sum(self._sizes):
            message = (
                f"Every cloud is empty or holds no return ({len(self._sizes):,} checked); check "
                "the sensor's connection, and the driver's range limits and filters."
            )
            found = warning if self._is_radar else error  # a radar may have had nothing in view
            yield found("empty-clouds", self.topic, message, count=len(self._sizes))
        if self._invalid:
            message = (
                f"{self._invalid:,} of {sum(self._sizes):,} points are not finite or lie beyond "
                f"{_FURTHEST_M:,} m; filter them before use, as unpack keeps every point."
            )
            yield warning("invalid-points", self.topic, message, count=self._invalid)
        if not self._is_whole and (partial := self._partial_sweeps()):
            message = (
                f"{len(partial):,} of {len(self._sizes):,} clouds cover only about "
                f"{np.median(partial):.0f} degrees of a full rotation. In CARLA, make the "
                "rotation frequency equal the tick rate, or collect whole sweeps; on a vehicle, "
                "look for lost packets or a wrong rotation speed in the driver."
            )
            figures = {"count": len(partial), "degrees": round(np.median(partial))}
            found = info if self._is_simulated else warning  # the rig chose `sweep: tick`
            yield found("partial-sweep", self.topic, message, **figures)
        # A simulated sweep made in one tick truly has one time.
        if self._times_problem and not self._times and not self._is_simulated:
            message = (
                f"It cannot be de-skewed, as {self._times_problem}; set the driver to take both "
                "the header stamp and the per-point times from the sensor's clock."
            )
            yield warning("point-times", self.topic, message)

    def _returns(self, cloud: Cloud, columns: Mapping[str, Array]) -> Array:
        """Returns the indices of valid returns, and counts the other points. A ray with no return
        is all zeros, or is not finite in an organised cloud."""
        x, y, z = (columns[axis] for axis in "xyz")
        reach_m = np.maximum(np.maximum(abs(x), abs(y)), abs(z))
        valid, missed = reach_m <= _FURTHEST_M, reach_m == 0
        if "intensity" in columns and columns["intensity"].ndim == 1:
            valid &= np.isfinite(columns["intensity"])
        if cloud.points.ndim == 2 and not cloud.is_dense:
            missed |= ~(np.isfinite(x) | np.isfinite(y) | np.isfinite(z))
        self._no_return += int(np.count_nonzero(missed))
        self._invalid += int(np.count_nonzero(~valid & ~missed))
        return np.flatnonzero(valid & ~missed)

    def _add_sweep(self, x: Array, y: Array) -> None:
        off_axis = (x != 0) | (y != 0)
        azimuths = np.sort(np.degrees(np.arctan2(y[off_axis], x[off_axis], dtype=float)) % 360)
        if len(azimuths):
            self._sweeps_deg.append(360 - np.diff(azimuths, append=azimuths[0] + 360).max())
            self._sectors[(azimuths // _SECTOR_DEG).astype(int) % len(self._sectors)] = True

    def _partial_sweeps(self) -> list[float]:
        """Returns the angles in degrees of the clouds that cover only part of a revolution. A
        narrow sensor sees the same sector each time, whereas partial sweeps move around."""
        sweeps, seen_deg = self._sweeps_deg, int(self._sectors.sum()) * _SECTOR_DEG
        if seen_deg >= 270:
            partial = [degrees for degrees in sweeps if degrees < 0.7 * seen_deg]
            # A driver's first and last clouds are commonly short.
            at_ends = sum(degrees < 0.7 * seen_deg for degrees in (sweeps[0], sweeps[-1]))
            return partial if len(partial) > at_ends or len(partial) == len(sweeps) else []
        # Keeping one tick in two always leaves the same side: the left, or the right.
        sides = sorted(int(half.sum()) for half in np.split(self._sectors, 2))
        return sweeps if sides[0] <= 2 and sides[1] >= len(self._sectors) // 2 - 1 else []

    def _add_details(self, columns: Mapping[str, Array], returns: Array) -> None:
        x, y, z = (columns[axis][returns].astype(np.float32) for axis in "xyz")
        level_m = np.hypot(x, y)
        ranges_m = np.hypot(level_m, z)
        self._ranges_m.append(np.append(_subsample(ranges_m), [ranges_m.min(), ranges_m.max()]))
        if name := next((name for name in RING_FIELDS if name in columns), None):
            channels = len(np.unique(columns[name]))
        else:
            channels = _distinct_elevations(np.degrees(np.arctan2(z, level_m)))
        self._channels = max(self._channels, channels)
        for name in _CLASS_FIELDS:
            if name in columns and columns[name].dtype.kind in "iu":
                self._add_classes(columns[name][returns])
                break


def _has_whole_sweeps(catalogue: Catalogue, stream: Stream) -> bool:
    """Says whether the recording's rig asked for whole sweeps from this LiDAR."""
    return (sidecar := catalogue.sidecar) is not None and any(
        sidecar.sensors[sensor["id"]].topic == stream.topic and sensor.get("sweep") != "tick"
        for sensor in sidecar.rig.get("sensors", ())
        if sensor["id"] in sidecar.sensors
    )


def _subsample(values: Array) -> Array:
    """Returns a few thousand evenly spaced values. The stride is odd, since an even one could keep
    hitting the same few LiDAR channels."""
    return values[:: len(values) // 4000 | 1]


def _distinct_elevations(degrees: Array) -> int:
    """Counts the channels of a cloud with no ring field, such as CARLA's, in which each channel has
    one exact elevation. Returns 0 if the elevations do not form bands."""
    steps = np.diff(np.sort(degrees))
    between = steps > 0.02
    is_banded = steps[~between].sum() < 0.1 * steps[between].sum()
    return int(between.sum()) + 1 if is_banded and between.sum() < len(degrees) / 10 else 0
