"""How the bridge and the nodes that follow it agree on a run.

The bridge announces the plan. Each follower reports, per topic, the newest stamp that it has dealt
with, and the bridge keeps only a few messages beyond that under way. Every publisher remembers at
least that many for late or slow readers. So a follower loses nothing, whenever it is discovered,
while a reader from outside is never waited for.
"""

import math
from typing import Generic, TypeVar

from pydantic import BaseModel
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String

from carla_sync.messages import topics
from carla_sync.messages.run import RunReport, Topic

PLAN = "/carla_sync/plan"
END = "/carla_sync/end"
# Anyone may publish on these, so the recorder reads a copy that only the bridge writes.
_SHARED_TOPICS = (topics.TF, topics.TF_STATIC)

_LEAST_AHEAD = 3
_AHEAD_S = 0.3
_SMALL_MESSAGE_HISTORY = 500

Model = TypeVar("Model", bound=BaseModel)


class Progress(BaseModel):
    newest_ns: dict[str, int] = {}
    wants_to_stop: bool = False
    error: str | None = None


class End(BaseModel):
    report: RunReport
    newest_ns: dict[str, int]


def progress_topic(follower: str) -> str:
    return f"/carla_sync/progress/{follower}"


def wire_name(topic: str) -> str:
    return f"/carla_sync{topic}" if topic in _SHARED_TOPICS else topic


def messages_ahead(topic: Topic) -> int:
    return max(_LEAST_AHEAD, math.ceil(topic.rate_hz * _AHEAD_S))


def remembering(depth: int) -> QoSProfile:
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def data_qos(topic: Topic) -> QoSProfile:
    return remembering(messages_ahead(topic) if topic.is_bulky else _SMALL_MESSAGE_HISTORY)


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

    def announcer_is_present(self) -> bool:
        return bool(self._node.count_publishers(self._topic))

    def _hear(self, message: String) -> None:
        self.heard = self._model.model_validate_json(message.data)
