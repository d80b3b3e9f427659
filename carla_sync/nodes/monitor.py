"""The monitor node: says on /diagnostics whether each camera still agrees with the LiDAR."""

import math
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage

from carla_sync.alignment.live import LiveCamera, WatchedCamera
from carla_sync.dataset.catalogue import Role, Stream, find_stream, one_stream
from carla_sync.dataset.formats.extrinsics import read_extrinsics, read_time_offsets
from carla_sync.dataset.sources.live_frames import LiveRig
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.messages.status import encode_statuses
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.discovery import LiveCatalogue
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.subscriptions import LiveSource, as_offered

_TF_DEPTH = 100
_QUEUE, _THRESHOLD_S = 10, 0.05
_EVERY_S = 0.5
# A topic that is silent for this long goes by its type.
_PATIENCE_S = 10.0


class MonitorNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("monitor", stop)
        self._lidar = self.declare("lidar", "", "Its id or topic. By default the only LiDAR.")
        self._cameras = self.declare_names("cameras", "By default all that have a camera_info.")
        file = self.declare("extrinsics", "", "A file for one camera, in place of tf's transform.")
        self._mount = read_extrinsics(Path(file)) if file else None
        self._offset_ns = sum(
            one.offset_ns for one in read_time_offsets([Path(file)] if file else [])
        )
        world = self.declare("world_frame", "", "By default the frame that the vehicle moves in.")
        self._rig = rig_on_tf(self, world or None)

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
        cameras = [replace(camera, offset_ns=self._offset_ns) for camera in cameras]
        source = LiveSource(self, on_simulated_time="/clock" in live.streams)
        clouds = source.subscribe(as_offered(self, lidar.topic, lidar.type, True))
        logger = self.get_logger()
        watched = [WatchedCamera(LiveCamera(self._rig, lidar, c, logger, mount)) for c in cameras]
        for stream, camera in zip(cameras, watched, strict=True):
            images = source.subscribe(as_offered(self, stream.topic, stream.type, True))
            pairs = NearestTimeSynchronizer(
                [clouds, images], _QUEUE, _THRESHOLD_S, offsets_ns={1: stream.offset_ns}
            )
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


def rig_on_tf(node: Node, world_frame: str | None = None) -> LiveRig:
    """Returns a rig that follows /tf and /tf_static, with the QoS of tf2's own listener."""
    rig = LiveRig(world_frame)
    latched = QoSProfile(depth=_TF_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    for topic, qos in ((topics.TF, _TF_DEPTH), (topics.TF_STATIC, latched)):
        add = partial(rig.add_transforms, is_static=topic == topics.TF_STATIC)
        node.create_subscription(TFMessage, topic, add, qos, raw=True)
    return rig
