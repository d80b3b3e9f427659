"""A copy plays as its source does: in the same order, and with the same QoS."""

import sqlite3

import numpy as np
import pytest
import yaml
from mcap.reader import make_reader
from mcap.writer import Writer
from rosbags import rosbag1
from rosbags.highlevel import AnyReader

from support.foreign_bags import FORMATS, MS, T0, messages, run, write_bag

TEXT = "std_msgs/msg/String"


def offered(folder):
    with AnyReader([folder]) as reader:
        return {c.topic: c.ext.offered_qos_profiles for c in reader.connections}


def latched(folder):
    profiles = offered(folder).items()
    return {t for t, own in profiles if own and own[0].durability.name == "TRANSIENT_LOCAL"}


@pytest.mark.parametrize("storage", FORMATS)
def test_messages_of_one_instant_keep_their_order(tmp_path, storage):
    built, rng = messages(storage), np.random.default_rng(0)
    stored = [
        (f"/t{topic}", T0 + tick * 50 * MS, built.make("std_msgs/String", f"<{tick}.{place}>"))
        for tick in range(5)
        for place, topic in enumerate(rng.integers(0, 4, 7))
    ]
    run("rewrite", write_bag(tmp_path, stored, storage), "-o", tmp_path / "new")
    with (tmp_path / "new" / "data_0.mcap").open("rb") as file:
        copied = [m.data for _, _, m in make_reader(file).iter_messages(log_time_order=False)]
    assert [data[8:13].decode() for data in copied] == [message.data for _, _, message in stored]


def test_a_ros1_topic_is_latched_if_any_of_its_publishers_latched(tmp_path):
    built = messages("ros1")
    with rosbag1.Writer(tmp_path / "a.bag") as writer:
        for number, (topic, latching) in enumerate([("/map", 0), ("/map", 1), ("/plain", 0)]):
            about = {"typestore": built.store, "callerid": f"/node{number}", "latching": latching}
            data = built.serialise(built.make("std_msgs/String", "x"))
            writer.write(writer.add_connection(topic, TEXT, **about), T0 + number, data)
    run("rewrite", tmp_path / "a.bag", "-o", tmp_path / "new")
    assert latched(tmp_path / "new") == {"/map"}


def test_latching_comes_along_from_an_mcap_of_ros1_messages(tmp_path):
    built = messages("ros1")
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start("ros1")
        schema = writer.register_schema("std_msgs/String", "ros1msg", b"string data")
        for topic, latching in {"/a": "1", "/b": "true", "/c": "0"}.items():
            channel = writer.register_channel(topic, "ros1", schema, {"latching": latching})
            writer.add_message(channel, T0, built.serialise(built.make("std_msgs/String", "x")), T0)
        writer.finish()
    run("rewrite", tmp_path / "a.mcap", "-o", tmp_path / "new")
    assert latched(tmp_path / "new") == {"/a", "/b"}


@pytest.mark.parametrize("version", [8, 9])
def test_a_qos_that_only_the_metadata_states_is_kept(tmp_path, version):
    bag = write_bag(tmp_path, [("/a", T0, messages().make("std_msgs/String", "x"))], "sqlite3")
    with sqlite3.connect(next(bag.glob("*.db3"))) as database:
        database.execute("UPDATE topics SET offered_qos_profiles = ''")
    database.close()
    durations = {key: {"sec": 3, "nsec": 0} for key in ("deadline", "lifespan")}
    profile = {"history": "keep_last", "depth": 7, "reliability": "best_effort", **durations}
    profile |= {"durability": "transient_local", "liveliness": "automatic"}
    profile |= {"liveliness_lease_duration": {"sec": 0, "nsec": 0}}
    profile |= {"avoid_ros_namespace_conventions": False}
    content = yaml.safe_load((bag / "metadata.yaml").read_text())
    (entry,) = content["rosbag2_bagfile_information"]["topics_with_message_count"]
    entry["topic_metadata"]["offered_qos_profiles"] = (
        [profile] if version == 9 else yaml.dump([profile])
    )
    (bag / "metadata.yaml").write_text(yaml.dump(content))
    run("rewrite", bag, "-o", tmp_path / "new")
    (kept,) = offered(tmp_path / "new")["/a"]
    assert (kept.depth, kept.reliability.name, kept.deadline.sec) == (7, "BEST_EFFORT", 3)
    assert latched(tmp_path / "new") == {"/a"} and kept.avoid_ros_namespace_conventions is False
