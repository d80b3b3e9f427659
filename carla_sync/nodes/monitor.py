"""The monitor node reports on /diagnostics whether each camera is still aligned with the LiDAR."""

import math
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from carla_sync.alignment.live import LiveCamera, WatchedCamera, encode_corrections
from carla_sync.dataset.catalogue import Role, Stream, find_stream, one_stream
from carla_sync.dataset.formats.extrinsics import read_extrinsics, read_time_offsets
from carla_sync.dataset.live_selection import sensors_among
from carla_sync.dataset.sources.live_frames import LiveRig
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.messages.status import encode_statuses
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.live_topics import LiveTopics
from carla_sync.nodes.subscriptions import Subscriber
from carla_sync.recording.plan import LiveRequest

_QUIET_S = 2.0
_QUEUE, _THRESHOLD_S = 10, 0.05
_EVERY_S = 0.5
# If a topic is silent for this long, its message type alone decides what sensor it is.
_FIRST_MESSAGE_TIMEOUT_S = 10.0


class MonitorNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("monitor", stop)
        self._lidar = self.declare(
            "lidar", "", "The LiDAR's id or topic. By default the only LiDAR."
        )
        self._cameras = self.declare_names(
            "cameras", "The cameras to watch. By default all that have a camera_info."
        )
        file = self.declare(
            "extrinsics", "", "A calibration file for one camera, to use in place of /tf."
        )
        self._mount = read_extrinsics(Path(file)) if file else None
        self._offset_ns = sum(
            one.offset_ns for one in read_time_offsets([Path(file)] if file else [])
        )
        world = self.declare(
            "world_frame", "", "The fixed tf frame. By default the one the vehicle moves in."
        )
        self._rig = rig_on_tf(self, world or None)
        self._corrects = self.declare(
            "publish_correction",
            False,
            "Publish a misaligned camera's corrected pose on /tf, as <camera frame>_corrected.",
        )

    def run(self) -> None:
        live = LiveTopics(self, LiveRequest(), only_sensors=True)
        self._wait_until_s = math.inf
        self.spin_until(
            lambda: self.stop.is_set() or (not self._missing(live) and live.is_quiet(_QUIET_S)),
            waiting_for=lambda: self._missing(live) or "no more topics to appear",
        )
        if self.stop.is_set():
            return
        lidar = one_stream(live.selection.streams.values(), Role.LIDAR, self._lidar or None)
        cameras = [one for one in self._photos(live) if _has_camera_info(one, live)]
        names, mount = ", ".join(map(str, cameras)), self._mount
        if mount is not None and len(cameras) > 1:
            raise BadInputError(
                f"The extrinsics file is for one camera; name one of {names}.", Option("cameras")
            )
        cameras = [replace(camera, offset_ns=self._offset_ns) for camera in cameras]
        if live.use_sim_time is None:
            live.use_sim_time = topics.CLOCK in live.selection.streams
        live.close(keep_clock=True)
        clouds, logger = Subscriber(self.inbox, lidar.topic, lidar.type), self.get_logger()
        watched = [
            WatchedCamera(LiveCamera(self._rig, lidar, c, logger, mount), corrects=self._corrects)
            for c in cameras
        ]
        for stream, camera in zip(cameras, watched, strict=True):
            images = Subscriber(self.inbox, stream.topic, stream.type)
            pairs = NearestTimeSynchronizer(
                [clouds, images], _QUEUE, _THRESHOLD_S, offsets_ns={1: stream.offset_ns}
            )
            pairs.registerCallback(camera.add)
            infos = Subscriber(self.inbox, topics.camera_info_beside(stream.topic), cdr.CAMERA_INFO)
            infos.registerCallback(camera.keep_info)
        publisher = self.advertise(cdr.DIAGNOSTICS, "/diagnostics", 10)

        def report() -> None:
            publisher.publish(encode_statuses(live.now_ns(), "", [c.status() for c in watched]))

        self.every(_EVERY_S, report)
        if self._corrects:
            transforms = self.advertise(cdr.TF, topics.TF, 100)

            def correct(cloud: bytes) -> None:
                if message := encode_corrections(watched, cloud):
                    transforms.publish(message)

            clouds.registerCallback(correct)
        logger.info(f"Watching the calibration of {names} against {lidar}.")
        while not self.stop.is_set():
            self.spin_once()
            for camera in watched:
                camera.examine()

    def _missing(self, live: LiveTopics) -> str | None:
        """Names the topics that the monitor still needs, since sensor drivers start at different
        times. Returns None if it has them all."""
        live.take()
        selection, named = live.selection, [*filter(None, [self._lidar]), *self._cameras]
        if absent := [name for name in named if not selection.named(name)]:
            return ", ".join(absent)
        if not self._lidar and not any(s.role is Role.LIDAR for s in selection.streams.values()):
            return "a LiDAR's PointCloud2 topic"
        photos = self._photos(live)
        if sum(_has_camera_info(one, live) for one in photos) < max(len(self._cameras), 1):
            return f"the camera_info of {', '.join(map(str, photos)) or 'a camera'}"
        self._wait_until_s = min(self._wait_until_s, time.monotonic() + _FIRST_MESSAGE_TIMEOUT_S)
        is_known = (self._lidar and self._cameras) or not selection.unsampled()
        if is_known or time.monotonic() > self._wait_until_s:
            return None
        return f"a message on {', '.join(selection.unsampled())}"

    def _photos(self, live: LiveTopics) -> list[Stream]:
        streams = live.selection.streams
        named = [find_stream(streams.values(), name, Kind.IMAGE) for name in self._cameras]
        return named or [one for one in sensors_among(streams) if one.role is Role.COLOUR]


def _has_camera_info(camera: Stream, live: LiveTopics) -> bool:
    return topics.camera_info_beside(camera.topic) in live.selection.streams


def rig_on_tf(node: BaseNode, world_frame: str | None = None) -> LiveRig:
    """Returns a LiveRig whose transforms are kept up to date from /tf and /tf_static."""
    rig = LiveRig(world_frame)
    for topic in (topics.TF, topics.TF_STATIC):
        add = partial(rig.add_transforms, is_static=topic == topics.TF_STATIC)
        Subscriber(node.inbox, topic, cdr.TF).registerCallback(add)
    return rig
