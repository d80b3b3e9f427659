"""Publishes an unpacked folder, for tools that only subscribe."""

import itertools
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from tf2_msgs.msg import TFMessage

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.links import StaticTransform
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.clouds import encode_points
from carla_sync.messages.images import encode_calibration, encode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.motion import Placement
from carla_sync.nodes.base import BaseNode, await_delivery
from carla_sync.nodes.bridge.lockstep import SETTLE_S
from carla_sync.nodes.subscriptions import LATCHED

_DEPTH = 10
_COLOUR_ORDERS = {1: "mono", 3: "bgr", 4: "bgra"}


@dataclass(frozen=True)
class Replay:
    folder: Path
    rate_hz: float
    loop: bool
    recorded_stamps: bool
    wait_s: float
    say: Callable[[str], None]


class ReplayNode(BaseNode):
    def __init__(self, settings: Replay, stop: threading.Event) -> None:
        super().__init__("replay", stop)
        self._settings = settings
        self._statics = self.create_publisher(TFMessage, topics.TF_STATIC, LATCHED.qos(1))
        self._mounts: dict[str, tuple[str, str, Placement]] = {}

    def run(self) -> None:
        settings = self._settings
        frames = FolderFrames(settings.folder)
        publishers = {
            name: [self.create_publisher(kind, topic, _DEPTH) for topic, kind in _topics_of(stream)]
            for name, stream in frames.streams.items()
        }
        everyone = list(itertools.chain(*publishers.values()))
        settings.say(
            f"Publishing {len(frames)} frames on {', '.join(p.topic_name for p in everyone)}."
        )
        self._publish_mounts(frames.static_transforms, 0)
        self.spin_until(
            lambda: self.stop.is_set() or any(p.get_subscription_count() for p in everyone),
            settings.wait_s,
        )
        due_s = time.monotonic() + SETTLE_S
        for index in itertools.count() if settings.loop else range(len(frames)):
            if self.stop.wait(max(due_s - time.monotonic(), 0)):
                return
            due_s = max(due_s + 1 / settings.rate_hz, time.monotonic())
            now_ns, captures = time.time_ns(), frames[index % len(frames)].captures
            recorded_ns = max(capture.stamp_ns or 0 for capture in captures.values())
            self._publish_mounts(frames.static_transforms, recorded_ns)
            for name, capture in captures.items():
                stamp_ns = (capture.stamp_ns if settings.recorded_stamps else None) or now_ns
                messages = _encode_capture(capture, stamp_ns, capture.frame_id or _ros_name(name))
                for publisher, data in zip(publishers[name], messages, strict=True):
                    publisher.publish(data)
        await_delivery(everyone)

    def _publish_mounts(self, transforms: Sequence[StaticTransform], recorded_ns: int) -> None:
        """Those in force at that time, if they have changed."""
        mounts = {
            t.child: (t.parent, t.child, Placement(t.xyz, t.xyzw))
            for t in sorted(transforms, key=lambda t: t.since_ns or 0)
            if (t.since_ns or 0) <= recorded_ns
        }
        if mounts != self._mounts:
            self._mounts = mounts
            self._statics.publish(motion.encode_transforms(time.time_ns(), list(mounts.values())))


def _topics_of(stream: Stream) -> list[tuple[str, type]]:
    """The recorded topic, decompressed, and any camera_info beside it, each with its type."""
    made_up = f"{stream.name}/{'image' if stream.kind is Kind.IMAGE else 'points'}"
    topic = "/" + _ros_name(topics.uncompressed(stream.topic) or made_up)
    if stream.kind is not Kind.IMAGE:
        return [(topic, PointCloud2 if stream.kind is Kind.CLOUD else get_message(stream.type))]
    info = [(topics.camera_info_beside(topic), CameraInfo)] if stream.intrinsics else []
    return [(topic, Image), *info]


def _ros_name(text: str) -> str:
    parts = (re.sub(r"[^A-Za-z0-9]+", "_", part) for part in text.split("/") if part)
    return "/".join(part if part[0].isalpha() else f"x{part}" for part in parts)


def _encode_capture(capture: Capture, stamp_ns: int, frame_id: str) -> list[bytes]:
    """One message for each of `_topics_of`."""
    stream, data = capture.stream, capture.load()
    if stream.kind is Kind.CLOUD:
        return [encode_points(stamp_ns, frame_id, data)]
    if stream.kind is Kind.SAMPLE:
        return [_encode_sample(stream.type, stamp_ns, frame_id, data)]
    messages = [encode_image(stamp_ns, frame_id, data, _encoding(data, stream.encoding))]
    if (camera := stream.intrinsics) is not None:
        size, distortion = (camera.width, camera.height), (camera.distortion_model, camera.d)
        messages.append(
            encode_calibration(stamp_ns, frame_id, size, distortion, (camera.k, camera.r, camera.p))
        )
    return messages


def _encoding(pixels: Array, recorded: str) -> str:
    channels, bits = np.atleast_3d(pixels).shape[2], 8 * pixels.itemsize
    if pixels.dtype.kind == "u" and channels in _COLOUR_ORDERS and "UC" not in recorded:
        return f"{_COLOUR_ORDERS[channels]}{bits}"
    return f"{bits}{pixels.dtype.kind.replace('i', 's').upper()}C{channels}"


def _encode_sample(type_name: str, stamp_ns: int, frame_id: str, row: Array) -> bytes:
    def axes(pattern: str, names: str = "x y z") -> Array:
        return np.array([row[pattern.format(name)] for name in names.split()])

    if type_name == cdr.NAV_SAT_FIX:
        place = axes("{}", "latitude_deg longitude_deg altitude_m")
        stddev_m = np.sqrt(abs(axes("variance_{}_m2", "east north up")))
        return motion.encode_fix(stamp_ns, frame_id, place, stddev_m, status=int(row["status"]))
    xyzw = axes("q{}", "x y z w").tolist()
    if type_name == cdr.ODOMETRY:
        link = (frame_id, "", Placement(axes("{}_m").tolist(), xyzw))
        return motion.encode_odometry(
            stamp_ns, link, axes("linear_{}_m_s"), axes("angular_{}_rad_s")
        )
    return motion.encode_imu(
        stamp_ns,
        frame_id,
        orientation=Placement((0, 0, 0), xyzw),
        gyro_rad_s=axes("gyro_{}_rad_s"),
        gyro_stddev=np.zeros(3),
        accel_m_s2=axes("accel_{}_m_s2"),
        accel_stddev=np.zeros(3),
    )
