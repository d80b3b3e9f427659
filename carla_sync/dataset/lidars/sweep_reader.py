"""Reads one LiDAR's sweeps, after checking its data and applying any corrections that the checks
find."""

from contextlib import suppress

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.checks.checklist import apply_checks
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, load_sweep
from carla_sync.dataset.sources.frames import AlignedFrames, Capture
from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.transforms import transform_points
from carla_sync.messages.point_times import has_time_field

# No sensor on a vehicle has most of its points further off.
_FURTHEST_M = 700


class SweepReader:
    """Loads one LiDAR's sweeps in one tf frame, de-skewed and with the checks' corrections."""

    def __init__(
        self,
        frames: AlignedFrames,
        stream: Stream,
        deskewing: Deskewing,
        *,
        uses_poses: bool = False,
    ) -> None:
        """Checks the LiDAR's data. `uses_poses` says that the caller needs the vehicle's poses even
        without de-skewing, so they are checked too."""
        # What does not depend on the options is checked once for all readers.
        self.sensor, lidar = Sensor.of(frames, stream), Sensor.of(frames, stream, deskewing)
        self.notes = apply_checks(self.sensor, Use.SWEEPS)
        is_deskewed = deskewing.enabled and self._has_point_times()
        if is_deskewed or uses_poses:
            self.notes += apply_checks(self.sensor, Use.POSES)
        if is_deskewed:
            self.notes += apply_checks(lidar, Use.POINT_TIMES)
        self.tree = lidar.tree
        # The frame that its sweeps are in.
        self.frame_id = self.tree.viewpoint
        self._stream, self._deskewing = stream, lidar.deskewing
        self._ego_box = frames.ego_box_of(stream)

    def level(self, *, world: bool = False) -> list[Note]:
        """Makes z point up in the vehicle's frame, `tree.ego`, and with `world` in the world frame
        too. Returns a note on each correction."""
        return apply_checks(self.sensor, Use.LEVEL_VEHICLE, *[Use.LEVEL_WORLD] * world)

    def _has_point_times(self) -> bool:
        if self.sensor.stream.is_simulated:  # nothing about them needs to be checked
            return False
        for capture in self.sensor.sweeps[:3]:
            with suppress(BadInputError):
                return has_time_field(capture.load())
        return False

    def load(self, capture: Capture) -> Sweep:
        """Decodes one cloud, and returns its valid points as a de-skewed sweep. It is thread-safe
        if the capture's own `load` is."""
        sweep = load_sweep(capture, self.tree, self._deskewing, self.frame_id)
        some = sweep.xyz[:: len(sweep.xyz) // 100 + 1]
        if len(some) and (usual_m := np.median(np.linalg.norm(some, axis=1))) > _FURTHEST_M:
            raise BadInputError(
                f"The points of {self._stream} lie about {usual_m:,.0f} m from their origin; "
                "convert them if they are in millimetres, or record the vehicle's poses if they "
                "are in a world frame."
            )
        if self._ego_box and sweep.is_deskewed:  # the vehicle's own body moves with its LiDAR
            measured = np.column_stack([sweep.cloud[axis][sweep.indices] for axis in "xyz"])
            ego_from_lidar = self.tree.mount(self.tree.ego, self.frame_id, sweep.time_ns or 0)
            is_own = self._ego_box.holds(transform_points(ego_from_lidar, measured))
            sweep.xyz[is_own] = measured[is_own]
        return sweep
