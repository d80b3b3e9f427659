"""The monitor node: says on /diagnostics whether each camera still agrees with the LiDAR."""

import math
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.time import Time
from tf2_ros import Buffer, TransformException, TransformListener

from carla_sync.alignment.camera_poses import Exposure
from carla_sync.alignment.drift import ALIGNED, EVERY_NS, MISALIGNED, UNKNOWN, DriftWatch
from carla_sync.alignment.score import Observation
from carla_sync.alignment.verdict import TOO_FEW_EDGES, UNDETERMINED, has_edges
from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.model import camera_model_of, load_image_for
from carla_sync.dataset.catalogue import Role, Stream, find_stream, one_stream
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from carla_sync.dataset.lidars.sweeps import Deskewing, load_sweep
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.transforms import Array, from_quaternion
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.status import OK, WARN, Status, encode_statuses
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.discovery import LiveCatalogue
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.subscriptions import LiveSource, as_offered

_ERROR, _STALE = 2, 3
_WORLD_FRAMES = ("odom", "map", "world")
# Poses are looked up this far around a sweep's stamp, which covers its points and the exposure
# under any delay.
_POSE_TIMES_NS = range(-250_000_000, 250_000_001, 25_000_000)
_QUEUE, _THRESHOLD_S = 10, 0.05
_EVERY_S, _STALE_REPORTS = 0.5, 10
# A topic that is silent for this long goes by its type.
_PATIENCE_S = 10.0


class MonitorNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("monitor", stop)
        self._lidar = self.declare("lidar", "", "Its id or topic. By default the only LiDAR.")
        self._cameras = self.declare_names("cameras", "By default all that have a camera_info.")
        file = self.declare("extrinsics", "", "A file for one camera, in place of tf's transform.")
        given = read_extrinsics(Path(file)) if file else None
        if given and given.is_like_tf:
            raise BadInputError(
                f"{file} is for the frame of a stereo camera, which the monitor cannot place; "
                "check a recording with `carla-sync inspect` instead."
            )
        self._mount = given.camera_from_lidar if given else None
        world = self.declare("world_frame", "", "By default the first of odom, map and world.")
        self._transforms = _Transforms(self, world)

    def run(self) -> None:
        live = LiveCatalogue(self)
        if (found := self._await_sensors(live)) is None:
            return
        lidar, cameras = found
        names, mount = ", ".join(map(str, cameras)), self._mount
        if mount is not None and len(cameras) > 1:
            raise BadInputError(
                f"The extrinsics are for one camera; name one of {names}.", Option("cameras")
            )
        source = LiveSource(self, on_simulated_time="/clock" in live.streams)
        clouds = source.subscribe(as_offered(self, lidar.topic, lidar.type, True))
        watched = [_WatchedCamera(self, c.topic, c.type, self._transforms, mount) for c in cameras]
        for stream, camera in zip(cameras, watched, strict=True):
            images = source.subscribe(as_offered(self, stream.topic, stream.type, True))
            pairs = NearestTimeSynchronizer([clouds, images], _QUEUE, _THRESHOLD_S)
            pairs.registerCallback(camera.add)
            info = as_offered(self, topics.camera_info_beside(stream.topic), cdr.CAMERA_INFO, False)
            source.subscribe(info).registerCallback(camera.keep_info)
        publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)

        def report() -> None:
            publisher.publish(encode_statuses(source.now_ns(), "", [c.status() for c in watched]))

        self.create_timer(_EVERY_S, report, clock=Clock(clock_type=ClockType.STEADY_TIME))
        self.get_logger().info(f"Watching {names} against {lidar}.")
        while not self.stop.is_set():
            self.take_all(0.1)
            for camera in watched:
                camera.examine()

    def _await_sensors(self, live: LiveCatalogue) -> tuple[Stream, list[Stream]] | None:
        """The LiDAR and the cameras. Drivers start at their own pace."""
        lidar, cameras = self._lidar, self._cameras
        patient_until_s = math.inf
        while live.wait_for([*filter(None, [lidar]), *cameras]):
            known = live.streams.values()
            named = [find_stream(known, name, Kind.IMAGE) for name in cameras]
            photos = named or [stream for stream in live.sensors() if stream.role is Role.COLOUR]
            calibrated = [s for s in photos if topics.camera_info_beside(s.topic) in live.streams]
            if not lidar and not any(stream.role is Role.LIDAR for stream in known):
                missing = "a LiDAR's PointCloud2 topic"
            elif len(calibrated) < max(len(named), 1):
                missing = f"the camera_info of {', '.join(map(str, photos)) or 'a camera'}"
            elif live.is_sampled or (lidar and named) or time.monotonic() > patient_until_s:
                return one_stream(known, Role.LIDAR, lidar or None), calibrated
            else:
                missing = "a message from each image and cloud topic"
                patient_until_s = min(patient_until_s, time.monotonic() + _PATIENCE_S)
            self.get_logger().warning(f"Waiting for {missing}.", throttle_duration_sec=5)
        return None


class _Transforms:
    """What tf knows."""

    def __init__(self, node: Any, world_frame: str) -> None:
        self._buffer = Buffer()
        self._listener = TransformListener(self._buffer, node)
        self._worlds = [world_frame] if world_frame else _WORLD_FRAMES

    def mount(self, camera: str, lidar: str) -> Array:
        with suppress(TransformException):
            if camera != lidar:
                numbers = self._look_up(camera, lidar, 0)
                return from_quaternion(numbers[3:], numbers[:3])
        raise BadInputError(
            f"No transform links {camera} to {lidar}; publish one, or set extrinsics:=FILE."
        )

    def around(self, lidar: str, stamp_ns: int) -> TransformBuffer:
        for world in self._worlds:
            poses = {}
            for time_ns in (stamp_ns + step_ns for step_ns in _POSE_TIMES_NS):
                with suppress(TransformException):
                    if time_ns > 0:  # to tf, zero means the latest
                        poses[time_ns] = self._look_up(world, lidar, time_ns)
            if poses:
                samples = np.array(list(poses)), np.array(list(poses.values()))
                return TransformBuffer([], [PoseTrack("odom", lidar, topics.TF, *samples)], lidar)
        return TransformBuffer([], [], lidar)

    def _look_up(self, target: str, source: str, time_ns: int) -> list[float]:
        link = self._buffer.lookup_transform(target, source, Time(nanoseconds=time_ns)).transform
        shift, turn = link.translation, link.rotation
        return [shift.x, shift.y, shift.z, turn.x, turn.y, turn.z, turn.w]


class _WatchedCamera:
    def __init__(
        self, node: Any, topic: str, type_name: str, transforms: _Transforms, mount: Array | None
    ) -> None:
        self.topic, self._type, self._transforms, self._mount = topic, type_name, transforms, mount
        self._logger = node.get_logger()
        self._watch = DriftWatch()
        self._info: bytes | None = None
        # A pair waits for the next to be due, and by then the poses after it have arrived.
        self._waiting: tuple[bytes, bytes] | None = None
        self._ready: tuple[bytes, bytes] | None = None
        self._problem, self._quiet_reports = "", 0

    def keep_info(self, info: bytes) -> None:
        self._info = info

    def add(self, cloud: bytes, image: bytes) -> None:
        self._quiet_reports = 0
        last_ns = cdr.peek_stamp_ns(self._waiting[0]) if self._waiting else None
        if last_ns is None or abs(cdr.peek_stamp_ns(cloud) - last_ns) >= 0.9 * EVERY_NS:
            self._ready, self._waiting = self._waiting, (cloud, image)

    def examine(self) -> None:
        """Only the newest pair, so that a slow machine checks less often and never lags."""
        if not self._ready:
            return
        pair, self._ready, was_alarmed = self._ready, None, self._watch.check.drift
        try:
            observation = self._observe(*pair)
        except (BadInputError, DecodeError) as error:
            problem = error.sentence if isinstance(error, BadInputError) else str(error)
            if problem != self._problem:
                self._logger.warning(f"{self.topic}: {problem}")
            self._problem = problem
            return
        self._problem = "" if has_edges(observation) else TOO_FEW_EDGES.reason
        if not self._problem and self._watch.add(observation).drift and not was_alarmed:
            self._logger.error(f"{self.topic}: {MISALIGNED}: {self._watch.check.reason}")

    def status(self) -> Status:
        name, check = f"calibration: {self.topic}", self._watch.check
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

    def _observe(self, cloud_data: bytes, image_data: bytes) -> Observation:
        if self._info is None:
            info_topic = topics.camera_info_beside(self.topic)
            raise BadInputError(f"Nothing has arrived on {info_topic}; publish it.")
        info = Payload(cdr.CAMERA_INFO, "cdr", self._info).message()
        cloud = decode_cloud(Payload(cdr.POINT_CLOUD, "cdr", cloud_data))
        picture = decode_image(Payload(self._type, "cdr", image_data))
        pixels = picture.pixels()
        intrinsics = Intrinsics.of_message(info, (pixels.shape[1], pixels.shape[0]))
        camera = Stream(self.topic, Kind.IMAGE, self.topic, intrinsics=intrinsics)
        lens, camera_from_optical = camera_model_of(camera)
        sweep_ns, exposure_ns = map(cdr.peek_stamp_ns, (cloud_data, image_data))
        image = load_image_for(Capture(camera, exposure_ns, None, lambda: pixels), lens)

        frame, mount = cloud.frame_id, self._mount
        if mount is None:
            mount = self._transforms.mount(picture.frame_id, frame)
        tree = self._transforms.around(frame, sweep_ns)
        exposure = Exposure(lens, camera_from_optical @ mount, tree, frame, sweep_ns, exposure_ns)
        lidar = Stream("lidar", Kind.CLOUD, "The LiDAR", frame_id=frame)
        sweep = load_sweep(Capture(lidar, sweep_ns, None, lambda: cloud.points), tree, Deskewing())
        return Observation(exposure, sweep, as_bgr(image))
