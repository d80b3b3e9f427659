"""CARLA's own ros-bridge and message packages, which judge our interface if installed."""

import os
from functools import cache
from pathlib import Path

import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

# A colcon workspace with ros-bridge under src/, and its two controllers built.
WORKSPACE = Path(os.environ.get("CARLA_SYNC_ROS_BRIDGE", "/opt/ros-bridge"))
_PACKAGES = ("carla_msgs", "derived_object_msgs")


def upstream(relative):
    if not (WORKSPACE / relative).exists():
        pytest.skip(f"ros-bridge's {relative} is absent; set CARLA_SYNC_ROS_BRIDGE")
    return WORKSPACE / relative


def stock_objects():
    return upstream("src/ros-bridge/carla_spawn_objects/config/objects.json")


@cache
def upstream_types():
    store, types = get_typestore(Stores.ROS2_HUMBLE), {}
    for package in _PACKAGES:
        if not (files := sorted(Path("/opt/ros").glob(f"*/share/{package}/msg/*.msg"))):
            pytest.skip(f"{package} is not installed")
        for path in files:
            types |= get_types_from_msg(path.read_text(), f"{package}/msg/{path.stem}")
    store.register({name: fields for name, fields in types.items() if "WithCovariance" not in name})
    return store


def assert_upstream_decodes(folder):
    """Each message reads with upstream's own .msg files, and they write the same bytes again.
    Returns the types that had a message."""
    store, seen = upstream_types(), set()
    with AnyReader([folder]) as reader:
        for connection, _, data in reader.messages():
            if (name := connection.msgtype).startswith(_PACKAGES):
                assert store.hash_rihs01(name) == reader.typestore.hash_rihs01(name), name
                again = bytes(store.serialize_cdr(store.deserialize_cdr(data, name), name))
                assert bytes(data) == again + bytes(-len(again) % 4), connection.topic
                seen.add(name.rpartition("/")[2])
    return seen
