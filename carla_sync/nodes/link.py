"""How the bridge and the nodes that follow it agree on a run.

The bridge announces the plan. Each follower reports, per topic, the newest stamp that it has dealt
with, and the bridge keeps only a few messages beyond that under way. Every publisher remembers at
least that many for late or slow readers. So a follower loses nothing, whenever it is discovered,
while a reader from outside is never waited for.
"""

import math
import os
from typing import Generic, TypeVar

from pydantic import BaseModel
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String

from carla_sync.messages import topics
from carla_sync.nodes.shelf import ShelfAddress
from carla_sync.nodes.shell import Shell
from carla_sync.process import LAUNCH_ID
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, RunReport

# Nodes of two launches in one ROS domain must not mistake each other.
_PRIVATE = f"/carla_sync/run_{os.environ.get(LAUNCH_ID, 0)}"
START = f"{_PRIVATE}/start"
END = f"{_PRIVATE}/end"
# The sync node's last word. A run without it has failed, even if no frame is missing.
MATCHED = f"{_PRIVATE}/matched"
# Without a bridge, the sync node announces what it found.
LIVE_PLAN = f"{_PRIVATE}/live_plan"
# Anyone may publish on these, so the recorder reads a copy that only the bridge writes.
_SHARED_TOPICS = (topics.TF, topics.TF_STATIC)

_LEAST_AHEAD = 3
_MOST_BULKY_AHEAD = 8
SMALL_MESSAGE_HISTORY = 500

Model = TypeVar("Model", bound=BaseModel)


class Start(BaseModel):
    plan: RunPlan
    shelf: ShelfAddress


class Progress(BaseModel):
    newest_ns: dict[str, int] = {}
    wants_to_stop: bool = False
    error: str | None = None


class End(BaseModel):
    report: RunReport
    newest_ns: dict[str, int]


class Matched(BaseModel):
    frames: int


def progress_topic(follower: str) -> str:
    return f"{_PRIVATE}/progress/{follower}"


def wire_name(topic: str) -> str:
    return f"{_PRIVATE}{topic}" if topic in _SHARED_TOPICS else topic


def stamps_of(topic: PlannedTopic) -> PlannedTopic:
    """A bulky topic's stamps alone: all that matching needs, and word that the shelf is filled."""
    name = f"{_PRIVATE}/stamps{topic.name}"
    return topic.model_copy(update={"name": name, "type": "builtin_interfaces/msg/Time"})


def messages_ahead(topic: PlannedTopic) -> int:
    ahead = max(_LEAST_AHEAD, math.ceil(topic.rate_hz * MAX_LAG_NS / 1e9))
    return min(ahead, _MOST_BULKY_AHEAD) if topic.is_bulky else ahead


def remembering(depth: int) -> QoSProfile:
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def data_qos(topic: PlannedTopic) -> QoSProfile:
    return remembering(messages_ahead(topic) if topic.is_bulky else SMALL_MESSAGE_HISTORY)


class Announcer:
    def __init__(self, node: Node, topic: str) -> None:
        self._publisher = node.create_publisher(String, topic, remembering(1))

    def say(self, content: BaseModel) -> None:
        self._publisher.publish(String(data=content.model_dump_json()))


class Listener(Generic[Model]):
    """The latest thing that an `Announcer` said."""

    def __init__(self, node: Node, topic: str, model: type[Model]) -> None:
        self.heard: Model | None = None
        self._node, self._topic, self._model = node, topic, model
        node.create_subscription(String, topic, self._hear, remembering(1))

    def await_word(self, shell: Shell) -> Model | None:
        """None if the node is stopped first."""
        shell.spin_until(lambda: self.heard is not None or shell.stop.is_set(), math.inf)
        return self.heard

    def announcer_is_present(self) -> bool:
        return bool(self._node.count_publishers(self._topic))

    def _hear(self, message: String) -> None:
        self.heard = self._model.model_validate_json(message.data)
