"""What the monitor and the viewer make of clouds and images as they arrive. None of it needs ROS.
Every message is given as its CDR bytes."""

from typing import NamedTuple, Protocol

from carla_sync.alignment.camera_poses import Exposure, exposure_of, picture_of
from carla_sync.alignment.drawing import draw_depth_legend, draw_points, visible_points
from carla_sync.alignment.drift import ALIGNED, EVERY_NS, MISALIGNED, UNKNOWN, DriftWatch
from carla_sync.alignment.score import Observation
from carla_sync.alignment.verdict import TOO_FEW_EDGES, UNDETERMINED, has_edges
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.sources.live_frames import LiveRig
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.status import OK, WARN, Status

_ERROR, _STALE = 2, 3
_STALE_REPORTS = 10
# These change from frame to frame while poses begin to arrive, and the status covers them.
_MOTION_NOTES = ("motion", "no-motion")


class Logger(Protocol):
    def warning(self, message: str, /) -> object: ...

    def error(self, message: str, /) -> object: ...


class LoadedPair(NamedTuple):
    exposure: Exposure
    sweep: Sweep
    picture_bgr: Array


class LiveCamera:
    """Puts a LiDAR's clouds into one camera's images, and logs each note and problem once."""

    def __init__(
        self,
        rig: LiveRig,
        lidar: Stream,
        camera: Stream,
        logger: Logger,
        extrinsics: Extrinsics | None = None,
    ) -> None:
        self.topic, self.logger = camera.topic, logger
        self._rig, self._lidar, self._camera = rig, lidar, camera
        self._options = ProjectionOptions(extrinsics=[extrinsics] if extrinsics else [])
        self._noted = set(_MOTION_NOTES)
        # Why the last pair could not be used, or empty if it could.
        self.problem = ""

    def keep_info(self, info: bytes) -> None:
        self._rig.add_camera_info(self.topic, info)

    def load(self, cloud: bytes, image: bytes) -> LoadedPair | None:
        """Returns None if the pair cannot be used, and `problem` then says why."""
        name = self._camera.name
        try:
            frames = self._rig.frames(self._lidar, cloud, self._camera, image)
            projector, frame = Projector(frames, self._options), frames[0]
            exposure = exposure_of(projector, frame, name)
            pair = LoadedPair(exposure, projector.sweep(frame), picture_of(projector, frame, name))
        except (BadInputError, DecodeError) as error:
            problem = error.sentence if isinstance(error, BadInputError) else str(error)
            if problem != self.problem:
                self.logger.warning(f"{self.topic}: {problem}")
            self.problem = problem
            return None
        self.problem = ""
        for note in projector.notes:
            if note.code not in self._noted:
                self._noted.add(note.code)
                self.logger.warning(note.sentence)
        return pair

    def overlay(self, cloud: bytes, image: bytes) -> Array | None:
        """Draws the cloud on the image. Returns None if the pair cannot be used, or if the poses
        between the two are still on their way."""
        if (pair := self.load(cloud, image)) is None:
            return None
        view = pair.exposure.view()
        if view.uncompensated and pair.exposure.tree.track:
            return None
        draw_points(pair.picture_bgr, visible_points(view, pair.sweep.xyz))
        draw_depth_legend(pair.picture_bgr)
        return pair.picture_bgr


class WatchedCamera:
    """Judges whether one camera still agrees with the LiDAR, and words that for /diagnostics."""

    def __init__(self, camera: LiveCamera) -> None:
        self._camera, self.keep_info = camera, camera.keep_info
        self._watch = DriftWatch()
        # A pair waits for the next to be due, and by then the poses after it have arrived.
        self._waiting: tuple[bytes, bytes] | None = None
        self._ready: tuple[bytes, bytes] | None = None
        self._problem, self._quiet_reports = "", 0

    def add(self, cloud: bytes, image: bytes) -> None:
        self._quiet_reports = 0
        last_ns = cdr.peek_stamp_ns(self._waiting[0]) if self._waiting else None
        if last_ns is None or abs(cdr.peek_stamp_ns(cloud) - last_ns) >= 0.9 * EVERY_NS:
            self._ready, self._waiting = self._waiting, (cloud, image)

    def examine(self) -> None:
        """Takes only the newest pair, so that a slow machine checks less often and never lags."""
        if not self._ready:
            return
        pair, self._ready, was_alarmed = self._ready, None, self._watch.check.drift
        if (loaded := self._camera.load(*pair)) is None:
            self._problem = self._camera.problem
            return
        observation = Observation(*loaded)
        self._problem = "" if has_edges(observation) else TOO_FEW_EDGES.reason
        if not self._problem and self._watch.add(observation).drift and not was_alarmed:
            reason = self._watch.check.reason
            self._camera.logger.error(f"{self._camera.topic}: {MISALIGNED}: {reason}")

    def status(self) -> Status:
        name, check = f"calibration: {self._camera.topic}", self._watch.check
        values = {"state": check.state, "verdict": check.verdict}
        unknown = {"state": UNKNOWN, "verdict": UNDETERMINED}
        self._quiet_reports += 1
        if drift := check.drift:
            level = _ERROR if drift.motion_compensated else WARN
            figures = drift.model_dump(exclude_none=True)
            return Status(name, values | figures, level, f"{MISALIGNED}: {check.reason}")
        if self._quiet_reports > _STALE_REPORTS:
            return Status(name, unknown, _STALE, "No cloud has an image within 50 ms.")
        if self._problem:
            return Status(name, unknown, WARN, self._problem)
        return Status(name, values, OK if check.state == ALIGNED else WARN, check.reason)
