"""Draws and checks clouds and images as they arrive, for the monitor and the viewer. It needs no
ROS, and takes every message as its CDR bytes."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from carla_sync.alignment.camera_poses import (
    ROTATION,
    Exposure,
    angle_deg,
    corrected,
    exposure_of,
    picture_of,
)
from carla_sync.alignment.drawing import draw_depth_legend, draw_points, visible_points
from carla_sync.alignment.drift import ALIGNED, EVERY_NS, MISALIGNED, UNKNOWN, WINDOW, DriftWatch
from carla_sync.alignment.score import Observation
from carla_sync.alignment.search import LEAST_ROTATION_DEG, SIGNIFICANT, SearchResult
from carla_sync.alignment.verdict import TOO_FEW_EDGES, UNDETERMINED, has_edges, judge
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.sources.live_frames import LiveRig
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.messages import cdr, motion
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.status import OK, WARN, Status

_ERROR, _STALE = 2, 3
_STALE_REPORTS = 10
# These change from frame to frame while poses begin to arrive, and the status covers them.
_MOTION_NOTES = ("motion", "no-motion")
# A correction rests on at least twice the frames that raised the alarm, and at most on these.
_LEAST_CORRECTION_FRAMES, _MOST_CORRECTION_FRAMES = 2 * WINDOW, 4 * WINDOW
# It is published only if its standard deviation about every axis is within this.
_CORRECTION_LIMIT_DEG = 0.2


class Logger(Protocol):
    def warning(self, message: str, /) -> object: ...

    def error(self, message: str, /) -> object: ...


class LoadedPair(NamedTuple):
    exposure: Exposure
    sweep: Sweep
    picture_bgr: Array


class CameraFrame(NamedTuple):
    """Describes the tf frame in a camera's image headers, and the transform from it to the camera's
    optical frame. The two differ if the tf frame has x forward, or belongs to the other camera of a
    stereo pair."""

    name: str
    lidar_frame: str
    lens_from_frame: Array


class LiveCamera:
    """Projects a LiDAR's clouds into one camera's images, and logs each note and problem once."""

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
        # As of the last pair that could be used.
        self.frame = CameraFrame("", "", np.eye(4))

    def keep_info(self, info: bytes) -> None:
        self._rig.add_camera_info(self.topic, info)

    def load(self, cloud: bytes, image: bytes) -> LoadedPair | None:
        """Decodes a cloud and an image, and finds the projection between them. Returns None if the
        pair cannot be used, and `problem` then says why."""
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
        self.frame = CameraFrame(
            projector.cameras[name].frame_id or name,
            projector.lidar.frame_id,
            projector.lens_from_frame(name),
        )
        for note in projector.notes:
            if note.code not in self._noted:
                self._noted.add(note.code)
                self.logger.warning(note.sentence)
        return pair

    def overlay(self, cloud: bytes, image: bytes) -> Array | None:
        """Draws the cloud on the image. Returns None if the pair cannot be used, or if the poses
        for the time between the two have not arrived yet."""
        if (pair := self.load(cloud, image)) is None:
            return None
        view = pair.exposure.view()
        if view.uncompensated and pair.exposure.tree.track:
            return None
        draw_points(pair.picture_bgr, visible_points(view, pair.sweep.xyz))
        draw_depth_legend(pair.picture_bgr)
        return pair.picture_bgr


class MountCorrector:
    """Fits a misaligned camera's mount to the frames that came after it moved."""

    def __init__(self) -> None:
        # None until the fit is sure, and again once the newest frames contradict it.
        self.found: SearchResult | None = None
        self._frames: deque[Observation] = deque(maxlen=_MOST_CORRECTION_FRAMES)
        self._since_fit = 0

    def add(self, new: Observation, watch: DriftWatch) -> None:
        """Adds a frame of a misaligned camera, and refits its mount every few frames. Call it after
        the frame has been added to `watch`."""
        if not watch.check.drift:
            self._start_again()
            return
        if new.uncompensated:  # the vehicle's motion may be all that is wrong with it
            return
        if not self._frames and not self.found:
            # The alarm takes all but one frame of a window, so these came after the camera moved.
            self._frames += [one for one in watch.window[2:-1] if not one.uncompensated]
        self._frames.append(new)
        self._since_fit += 1
        is_due = self._since_fit >= (_LEAST_CORRECTION_FRAMES if self.found else WINDOW)
        if is_due and len(self._frames) >= _LEAST_CORRECTION_FRAMES:
            self._since_fit, judgement = 0, judge(list(self._frames))
            if (
                (fit := judgement.search)
                and judgement.is_moved
                and judgement.verdict != UNDETERMINED
            ):
                self.found = fit if _deviation_deg(fit) <= _CORRECTION_LIMIT_DEG else self.found
        latest = watch.judgement.search
        if self.found and latest and latest.is_clear and _contradicts(latest, self.found):
            self._start_again()

    def mount(self, given: Array) -> Array | None:
        """Returns the corrected camera_from_lidar, or None until there is one. Only the rotation
        changes, unless the fit shows a significant translation."""
        if not self.found:
            return None
        mount = corrected(given, self.found.best.correction)
        if not self.found.has_translation:
            mount[:3, 3] = -mount[:3, :3] @ inverse(given)[:3, 3]
        return mount

    def _start_again(self) -> None:
        self.found, self._since_fit = None, 0
        self._frames.clear()


def _deviation_deg(found: SearchResult) -> float:
    """Gives the standard deviation of the rotation about its least certain axis."""
    return math.degrees(math.sqrt(np.linalg.eigvalsh(found.covariance[:3, :3])[-1]))


def _contradicts(latest: SearchResult, found: SearchResult) -> bool:
    change = (latest.best.correction - found.best.correction)[ROTATION]
    distance = change @ np.linalg.solve(latest.covariance[:3, :3], change)
    return bool(distance > SIGNIFICANT**2 and angle_deg(change) > LEAST_ROTATION_DEG)


class WatchedCamera:
    """Judges whether one camera still agrees with the LiDAR, and reports the verdict as a status
    for /diagnostics."""

    def __init__(self, camera: LiveCamera, *, corrects: bool = False) -> None:
        self._camera, self.keep_info = camera, camera.keep_info
        self._watch, self._corrector = DriftWatch(), MountCorrector() if corrects else None
        # For tf: the LiDAR's frame, the corrected frame, and its pose in the LiDAR's frame.
        self.correction: tuple[str, str, motion.Placement] | None = None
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
        """Checks the calibration on the newest pair of cloud and image. Older pairs are skipped, so
        that a slow machine checks less often and never lags."""
        if not self._ready:
            return
        pair, self._ready, was_alarmed = self._ready, None, self._watch.check.drift
        if (loaded := self._camera.load(*pair)) is None:
            self._problem = self._camera.problem
            return
        observation = Observation(*loaded)
        self._problem = "" if has_edges(observation) else TOO_FEW_EDGES.reason
        if self._problem:
            return
        if self._watch.add(observation).drift and not was_alarmed:
            reason = self._watch.check.reason
            self._camera.logger.error(f"{self._camera.topic}: {MISALIGNED}: {reason}")
        if self._corrector:
            self._corrector.add(observation, self._watch)
            self._set_correction(self._corrector.mount(observation.exposure.mount))

    def _set_correction(self, mount: Array | None) -> None:
        frame, before, self.correction = self._camera.frame, self.correction, None
        child = f"{frame.name}_corrected"
        if mount is not None:
            placement = motion.Placement.of(inverse(mount) @ frame.lens_from_frame)
            self.correction = frame.lidar_frame, child, placement
        if bool(before) != bool(self.correction):
            verb = "Stopped publishing" if before else "Publishing"
            self._camera.logger.warning(f"{self._camera.topic}: {verb} {child} on /tf.")

    def status(self) -> Status:
        name, check = f"calibration: {self._camera.topic}", self._watch.check
        values = {"state": check.state, "verdict": check.verdict}
        unknown = {"state": UNKNOWN, "verdict": UNDETERMINED}
        self._quiet_reports += 1
        if drift := check.drift:
            level = _ERROR if drift.motion_compensated else WARN
            figures = drift.model_dump(exclude_none=True)
            if self.correction and self._corrector and (found := self._corrector.found):
                figures["corrected_frame"] = self.correction[1]
                figures["correction_deviation_deg"] = round(_deviation_deg(found), 2)
            return Status(name, values | figures, level, f"{MISALIGNED}: {check.reason}")
        if self._quiet_reports > _STALE_REPORTS:
            return Status(name, unknown, _STALE, "No cloud has an image within 50 ms.")
        if self._problem:
            return Status(name, unknown, WARN, self._problem)
        return Status(name, values, OK if check.state == ALIGNED else WARN, check.reason)


def encode_corrections(cameras: Iterable[WatchedCamera], cloud: bytes) -> bytes | None:
    """Gives a TFMessage of the corrected frames with a cloud's stamp, or None if there are none.
    Cameras that share a frame give it only once."""
    links = {one.correction[1]: one.correction for one in cameras if one.correction}
    return motion.encode_transforms(cdr.peek_stamp_ns(cloud), links.values()) if links else None
