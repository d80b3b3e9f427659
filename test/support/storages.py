"""Recordings through the recorder's storages, without any node."""

import threading
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

from rosbags.rosbag2 import Reader

from carla_sync.recording.writer import Recording
from carla_sync.simulation import loop
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.rigs import make_rig, sensor

STORAGE_NAMES = ["mcap", "sqlite3", "mcap_threaded"]


def storage_named(name):
    from carla_sync.nodes.recorder.storage import STORAGES

    return STORAGES[name]


@cache
def short_run():
    """The plan, the messages and the report of a simulated run."""
    plans, sent = [], []
    sink = SimpleNamespace(begin=plans.append, tick=lambda *_: None, send=sent.append)
    rig = make_rig(sensor("lidar"), sensor("rgb"), sensor("imu"), duration=1.5)
    report = loop.run(rig, BuiltinSimulator(), sink, threading.Event())
    return plans[0], sent, report


def start_recording(folder, storage, **options):
    plan = short_run()[0]
    plan = plan.model_copy(update={"storage": plan.storage.model_copy(update=options)})
    return Recording(folder, plan, storage_named(storage))


def store_short_run(folder, storage, **options):
    _, sent, report = short_run()
    recording = start_recording(folder, storage, **options)
    for message in sent:
        recording.add(message)
    return recording.close(report)


def by_topic(messages):
    found = defaultdict(list)
    for topic, _, data in messages:
        if topic != "/sync/frames":
            found[topic].append(bytes(data))
    return found


def stored_in(folder):
    """The messages by topic, as rosbags reads them."""
    with Reader(folder) as reader:
        return by_topic((c.topic, time_ns, data) for c, time_ns, data in reader.messages())
