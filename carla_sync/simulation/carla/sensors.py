"""Attaching a rig's sensors to a vehicle, and queueing what they send by frame number."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.rig.attributes import ATTRIBUTES, AttributeValue
from carla_sync.simulation.carla import conversions
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.protocol import RunStopped, SensorRequest

_STOP_CHECK_S = 0.1


class FrameQueues:
    """The client's callbacks fill these. Each stream keeps its newest `limit` items, so a server
    that cannot be held back costs frames and not memory."""

    def __init__(self, limit: int, stop: threading.Event) -> None:
        self._queues: defaultdict[str, deque[tuple[int, Any]]] = defaultdict(
            lambda: deque(maxlen=limit)
        )
        self._first: dict[str, int] = {}
        self._latest: dict[str, tuple[int, ...]] = {}
        self._changed = threading.Condition()
        self._stop = stop

    def put(self, stream: str, frame: int, item: Any) -> None:
        with self._changed:
            self._queues[stream].append((frame, item))
            if frame > self.newest_frame(stream):
                self._latest[stream] = (*self.latest_frames(stream)[-1:], frame)
            self._first.setdefault(stream, frame)
            self._changed.notify_all()

    def first_frame(self, stream: str) -> int | None:
        return self._first.get(stream)

    def latest_frames(self, stream: str) -> tuple[int, ...]:
        """Up to two, the newest last."""
        return self._latest.get(stream, ())

    def newest_frame(self, stream: str) -> int:
        return max(self.latest_frames(stream), default=-1)

    def wait(self, stream: str, frame: int, timeout_s: float) -> bool:
        """Whether the stream reached this frame in time."""
        deadline_s = time.monotonic() + timeout_s
        with self._changed:
            while not self._stop.is_set():
                if self.newest_frame(stream) >= frame:
                    return True
                left_s = deadline_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, _STOP_CHECK_S))
        raise RunStopped("it was stopped on request")

    def take(self, stream: str, frame: int) -> Any:
        """The item of this frame or None. Older items are dropped."""
        with self._changed:
            queue = self._queues[stream]
            while queue and queue[0][0] < frame:
                queue.popleft()
            return queue.popleft()[1] if queue and queue[0][0] == frame else None

    def take_next(self, stream: str) -> Any:
        """The oldest item. From a full queue it is the newest, since one long gap spoils fewer
        LiDAR sweeps than many short ones."""
        with self._changed:
            queue = self._queues[stream]
            return self.take(stream, queue[-1 if len(queue) == queue.maxlen else 0][0])


def attach_sensors(
    connection: CarlaConnection, ego: Any, requests: Sequence[SensorRequest], queues: FrameQueues
) -> dict[str, dict[str, AttributeValue]]:
    """Returns each sensor's attributes as the server reports them."""
    api, world = connection.api, ego.get_world()
    library = world.get_blueprint_library()
    blueprints = [_blueprint(library, request, connection.server_version) for request in requests]
    actors: list[Any] = []
    connection.on_close(
        lambda: connection.client.apply_batch_sync(
            [api.command.DestroyActor(actor.id) for actor in actors], False
        )
    )
    reported = {}
    for request, blueprint in zip(requests, blueprints, strict=True):
        actor = world.spawn_actor(
            blueprint, conversions.transform(api, request.mount), attach_to=ego
        )
        actors.append(actor)
        actor.listen(lambda data, name=request.id: queues.put(name, data.frame, data))
        connection.on_close(actor.stop, needs_server=False)
        reported[request.id] = _typed(request, actor.attributes)
    return reported


def _blueprint(library: Any, request: SensorRequest, version: str) -> Any:
    try:
        blueprint = library.find(request.type.value)
    except IndexError:
        raise BadInputError(
            f"CARLA {version} has no {request.type.value}; remove {request.id} from the rig."
        ) from None
    for name, value in request.attributes.items():
        attribute = ATTRIBUTES[request.type][name]
        if blueprint.has_attribute(name):
            blueprint.set_attribute(name, str(value).lower())
        elif value != attribute.default and not attribute.ours:
            raise BadInputError(
                f"CARLA {version} has no attribute {name} on {request.type.value}; remove it from "
                f"{request.id}."
            )
    return blueprint


def _typed(request: SensorRequest, texts: dict[str, str]) -> dict[str, AttributeValue]:
    typed: dict[str, AttributeValue] = dict(sorted(texts.items()))
    for name in texts.keys() & ATTRIBUTES[request.type].keys():
        with suppress(ValueError):  # a value that we would refuse is still worth recording
            typed[name] = ATTRIBUTES[request.type][name].read(texts[name])
    return typed
