"""Publishes an unpacked folder, for tools that only subscribe."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.folder_messages import encode_capture, topics_of
from carla_sync.dataset.transforms.links import StaticTransform
from carla_sync.files.text import counted
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.motion import Placement
from carla_sync.nodes.base import BaseNode, await_delivery
from carla_sync.nodes.bridge.lockstep import SETTLE_S
from carla_sync.nodes.subscriptions import LATCHED

_DEPTH = 10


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
        self._statics = self.advertise(cdr.TF, topics.TF_STATIC, LATCHED.qos(1))
        self._mounts: dict[str, tuple[str, str, Placement]] = {}

    def run(self) -> None:
        settings = self._settings
        frames = FolderFrames(settings.folder)
        publishers = {
            name: [self.advertise(kind, topic, _DEPTH) for topic, kind in topics_of(stream)]
            for name, stream in frames.streams.items()
        }
        everyone = list(itertools.chain(*publishers.values()))
        settings.say(
            f"Publishing {counted(len(frames), 'frame')} on "
            f"{', '.join(p.topic_name for p in everyone)}."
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
                messages = encode_capture(capture, name, stamp_ns)
                for publisher, data in zip(publishers[name], messages, strict=True):
                    publisher.publish(data)
        await_delivery(everyone)

    def _publish_mounts(self, transforms: Sequence[StaticTransform], recorded_ns: int) -> None:
        """Publishes the static transforms that applied at that time, if they have changed."""
        mounts = {
            t.child: (t.parent, t.child, Placement(t.xyz, t.xyzw))
            for t in sorted(transforms, key=lambda t: t.since_ns or 0)
            if (t.since_ns or 0) <= recorded_ns
        }
        if mounts != self._mounts:
            self._mounts = mounts
            self._statics.publish(motion.encode_transforms(time.time_ns(), list(mounts.values())))
