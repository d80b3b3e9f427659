"""The monitor node: says on /diagnostics whether each camera still agrees with the LiDAR."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.time import Time
from tf2_ros import Buffer, TransformException, TransformListener

from carla_sync.alignment import watch
from carla_sync.dataset.extrinsics import read_extrinsics
from carla_sync.dataset.frames import Capture, Stream
from carla_sync.dataset.images import as_bgr
from carla_sync.dataset.intrinsics import Intrinsics
from carla_sync.dataset.projection import View, lens_of, load_image_for
from carla_sync.dataset.sweeps import Deskewing, load_sweep
from carla_sync.dataset.transform_buffer import PoseTrack, TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, from_quaternion
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.status import OK, WARN, Status, encode_statuses
from carla_sync.nodes.discovery import as_offered, await_topics, default_streams
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.live import LiveSource
from carla_sync.nodes.shell import Shell

_ERROR, _STALE = 2, 3
_LEVELS = {watch.ALIGNED: OK, watch.UNKNOWN: WARN, watch.MISALIGNED: _ERROR}
_NOT_A_PHOTO = re.compile("depth|semantic|instance|radar", re.IGNORECASE)
_WORLD_FRAMES = ("odom", "map", "world")
# Poses are looked up this far around a sweep's stamp, which covers its points and the exposure.
_POSE_TIMES_NS = range(-200_000_000, 200_000_001, 25_000_000)
_QUEUE, _THRESHOLD_S = 10, 0.05
_EVERY_S, _STALE_REPORTS = 0.5, 10


def run(shell: Shell) -> None:
    lidar, cameras = shell.topic("lidar"), shell.topics("cameras")
    file = shell.parameter("extrinsics")
    mount = read_extrinsics(Path(str(file))).camera_from_lidar if file else None
    frames = _Frames(shell.node, str(shell.parameter("world_frame")))
    if (found := _await_sensors(shell, lidar, cameras)) is None:
        return
    types, lidar, cameras = found
    if mount is not None and len(cameras) > 1:
        raise BadInputError(
            f"The extrinsics are for one camera; set cameras:= to one of {cameras}."
        )
    source = LiveSource(shell, on_simulated_time="/clock" in types)
    clouds = source.subscribe(as_offered(shell, lidar, cdr.POINT_CLOUD, True))
    watched = [_Camera(shell.node, name, types[name], frames, mount) for name in cameras]
    for camera in watched:
        pair = [
            clouds,
            source.subscribe(as_offered(shell, camera.topic, types[camera.topic], True)),
        ]
        NearestTimeSynchronizer(pair, _QUEUE, _THRESHOLD_S).registerCallback(camera.add)
        info = as_offered(shell, topics.camera_info_beside(camera.topic), cdr.CAMERA_INFO, False)
        source.subscribe(info).registerCallback(camera.keep_info)
    publisher = shell.node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def report() -> None:
        publisher.publish(encode_statuses(source.now_ns(), "", [c.status() for c in watched]))

    shell.node.create_timer(_EVERY_S, report, clock=Clock(clock_type=ClockType.STEADY_TIME))
    shell.node.get_logger().info(f"Watching {', '.join(cameras)} against {lidar}.")
    while not shell.stop.is_set():
        shell.take_all(0.1)
        for camera in watched:
            camera.examine()


def _await_sensors(
    shell: Shell, lidar: str, cameras: list[str]
) -> tuple[dict[str, str], str, list[str]] | None:
    """The topics' types, the LiDAR and the cameras. Drivers start at their own pace."""
    needed = [*filter(None, [lidar]), *cameras, *map(topics.camera_info_beside, cameras)]
    while (types := await_topics(shell, needed)) is not None:
        usual = [name for name in default_streams(types) if not _NOT_A_PHOTO.search(name)]
        clouds = [name for name in types if types[name] == cdr.POINT_CLOUD]
        pictures = [name for name in types if types[name] in cdr.PICTURES]
        lidars = [lidar] if lidar else [name for name in usual if name in clouds]
        photos = cameras or [
            name for name in usual if name in pictures and topics.camera_info_beside(name) in types
        ]
        if len(lidars) > 1 or not set(lidars) <= set(clouds):
            found = ", ".join(clouds) or "none"
            raise BadInputError(f"Set lidar:= to one PointCloud2 topic; found {found}.")
        if not set(photos) <= set(pictures):
            found = ", ".join(pictures) or "none"
            raise BadInputError(f"Set cameras:= to image topics; found {found}.")
        if lidars and photos:
            return types, lidars[0], photos
        missing = "an image topic with a camera_info" if lidars else "a LiDAR's PointCloud2 topic"
        shell.node.get_logger().warning(f"Waiting for {missing}.", throttle_duration_sec=5)
    return None


class _Frames:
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


class _Camera:
    def __init__(
        self, node: Any, topic: str, type_name: str, frames: _Frames, mount: Array | None
    ) -> None:
        self.topic, self._type, self._frames, self._mount = topic, type_name, frames, mount
        self._logger = node.get_logger()
        self._watch = watch.Watch()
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
        if last_ns is None or abs(cdr.peek_stamp_ns(cloud) - last_ns) >= 0.9 * watch.EVERY_NS:
            self._ready, self._waiting = self._waiting, (cloud, image)

    def examine(self) -> None:
        """Only the newest pair, so that a slow machine checks less often and never lags."""
        if not self._ready:
            return
        pair, self._ready, before = self._ready, None, self._watch.health.state
        try:
            found = self._check(*pair)
        except (BadInputError, DecodeError) as error:
            if str(error) != self._problem:
                self._logger.warning(f"{self.topic}: {error}")
            self._problem = str(error)
            return
        self._problem = "" if found else watch.Health().describe()
        if found and self._watch.add(found).state == watch.MISALIGNED != before:
            self._logger.error(f"{self.topic}: {self._describe()}")

    def status(self) -> Status:
        health, self._quiet_reports = self._watch.health, self._quiet_reports + 1
        state, message = health.state, self._describe()
        level = WARN if health.uncompensated else _LEVELS[state]
        if state != watch.MISALIGNED and self._quiet_reports > _STALE_REPORTS:
            state, level, message = watch.UNKNOWN, _STALE, "No cloud has an image within 50 ms."
        elif state != watch.MISALIGNED and self._problem:
            state, level, message = watch.UNKNOWN, WARN, self._problem
        return Status(
            f"calibration: {self.topic}", {"state": state, **health.figures()}, level, message
        )

    def _describe(self) -> str:
        health = self._watch.health
        text = health.describe(f"since stamp {(health.since_ns or 0) / 1e9:.1f}")
        return f"{watch.MISALIGNED}: {text}" if health.peak else text

    def _check(self, cloud_data: bytes, image_data: bytes) -> watch.Check | None:
        if self._info is None:
            info_topic = topics.camera_info_beside(self.topic)
            raise BadInputError(f"Nothing has arrived on {info_topic}; publish it.")
        info = Payload(cdr.CAMERA_INFO, "cdr", self._info).message()
        k, r, p = (np.array(values).reshape(3, -1) for values in (info.k, info.r, info.p))
        lenses = Intrinsics(
            info.width, info.height, k, info.distortion_model, np.array(info.d), r, p
        )
        camera = Stream(self.topic, Kind.IMAGE, self.topic, intrinsics=lenses)
        lens, camera_from_optical = lens_of(camera)
        cloud = decode_cloud(Payload(cdr.POINT_CLOUD, "cdr", cloud_data))
        picture = decode_image(Payload(self._type, "cdr", image_data))
        sweep_ns, exposure_ns = map(cdr.peek_stamp_ns, (cloud_data, image_data))
        image = load_image_for(Capture(camera, exposure_ns, None, picture.pixels), lens)

        frame, mount = cloud.frame_id, self._mount
        if mount is None:
            mount = self._frames.mount(picture.frame_id, frame)
        tree = self._frames.around(frame, sweep_ns)
        view = View(lens, camera_from_optical @ mount, "")
        view = view.through_motion(tree, frame, sweep_ns, exposure_ns)
        lidar = Stream("lidar", Kind.CLOUD, "The LiDAR", frame_id=frame)
        sweep = load_sweep(Capture(lidar, sweep_ns, None, lambda: cloud.points), tree, Deskewing())
        return watch.check(sweep, as_bgr(image), exposure_ns, view)
