"""Publishes an unpacked folder, for tools that only subscribe."""

import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rosidl_runtime_py.utilities import get_message
from tf2_msgs.msg import TFMessage

from carla_sync.dataset.folder_frames import FolderFrames
from carla_sync.dataset.frames import Stream
from carla_sync.dataset.republishing import encode_capture, message_types
from carla_sync.messages import topics
from carla_sync.messages.kinds import Kind
from carla_sync.messages.motion import Placement, encode_transforms
from carla_sync.nodes import link
from carla_sync.nodes.shell import Shell

_DEPTH = 10
# Time for a subscriber's other topics to be discovered, and for the last frame to leave.
_SETTLE_S = 1.0


@dataclass(frozen=True)
class Replay:
    folder: Path
    rate_hz: float
    loop: bool
    recorded_stamps: bool
    wait_s: float
    say: Callable[[str], None]

    def run(self, shell: Shell) -> None:
        frames, node = FolderFrames(self.folder), shell.node
        publishers = {
            name: [
                node.create_publisher(get_message(type_name), topic, _DEPTH)
                for topic, type_name in zip(_topics_of(stream), message_types(stream), strict=False)
            ]
            for name, stream in frames.streams.items()
        }
        everyone = list(itertools.chain(*publishers.values()))
        self.say(f"Publishing {len(frames)} frames on {', '.join(p.topic_name for p in everyone)}.")
        if links := [
            (t.parent, t.child, Placement(t.xyz, t.xyzw)) for t in frames.static_transforms
        ]:
            statics = node.create_publisher(TFMessage, topics.TF_STATIC, link.remembering(1))
            statics.publish(encode_transforms(time.time_ns(), links))
        shell.spin_until(
            lambda: shell.stop.is_set() or any(p.get_subscription_count() for p in everyone),
            self.wait_s,
        )
        due_s = time.monotonic() + _SETTLE_S
        for index in itertools.count() if self.loop else range(len(frames)):
            if shell.stop.wait(max(due_s - time.monotonic(), 0)):
                return
            due_s = max(due_s + 1 / self.rate_hz, time.monotonic())
            now_ns = time.time_ns()
            for name, capture in frames[index % len(frames)].captures.items():
                stamp_ns = (capture.stamp_ns if self.recorded_stamps else None) or now_ns
                messages = encode_capture(capture, stamp_ns, capture.frame_id or _ros_name(name))
                for publisher, data in zip(publishers[name], messages, strict=True):
                    publisher.publish(data)
        shell.stop.wait(_SETTLE_S)


def _topics_of(stream: Stream) -> tuple[str, str]:
    """The recorded topic, decompressed, and the camera_info beside it."""
    made_up = f"{stream.name}/{'image' if stream.kind is Kind.IMAGE else 'points'}"
    topic = "/" + _ros_name(topics.uncompressed(stream.topic) or made_up)
    return topic, topics.camera_info_beside(topic)


def _ros_name(text: str) -> str:
    parts = (re.sub(r"[^A-Za-z0-9]+", "_", part) for part in text.split("/") if part)
    return "/".join(part if part[0].isalpha() else f"x{part}" for part in parts)
