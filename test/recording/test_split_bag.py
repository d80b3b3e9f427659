import zlib

import pytest
from mcap.reader import make_reader
from mcap.stream_reader import StreamReader
from rosbags.rosbag2 import Reader

from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.plan import StoragePlan
from carla_sync.recording.rosbag2_metadata import channel_for
from carla_sync.recording.split_bag import SplitBag

SECOND = 10**9


def split_bag(folder, compression="none"):
    plan = StoragePlan(compression=compression, keep="all", split_ns=SECOND, split_bytes=None)
    return SplitBag(folder, [], plan, McapWriter)


def text(words):
    return cdr.serialise(cdr.make(cdr.STRING, words))


def held_by(path):
    with path.open("rb") as file:
        return [(c.topic, message.data) for _, c, message in make_reader(file).iter_messages()]


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_topics_come_at_any_time_and_every_checksum_is_right(tmp_path, compression):
    bag = split_bag(tmp_path, compression)
    for step in range(25):
        if step % 6 == 0:
            bag.add_channel(channel_for(topic := f"/from_{step}", cdr.STRING))
        bag.write(Message(topic, step * SECOND // 10, text("x" * 9000 * step)))
    bag.close()
    with Reader(tmp_path) as reader:
        assert [c.msgcount for c in reader.connections] == [6, 6, 6, 6, 1]
        assert [len(data) // 9000 for _, _, data in reader.messages()] == list(range(25))
    paths = list(tmp_path.glob("*.mcap"))
    assert len(paths) == 3
    for path in paths:
        with path.open("rb") as file:
            kinds = {type(r).__name__: r for r in StreamReader(file, emit_chunks=True).records}
            file.seek(0)
            list(StreamReader(file, validate_crcs=True).records)
        assert kinds["Chunk"].uncompressed_crc and kinds["DataEnd"].data_section_crc
        summary = path.read_bytes()[kinds["Footer"].summary_start : -12]
        assert kinds["Footer"].summary_crc == zlib.crc32(summary)


def test_each_split_starts_with_the_newest_of_every_latched_topic_and_frame(tmp_path):
    def link(child, stamp_ns):
        vector = cdr.make("geometry_msgs/msg/Vector3", 0, 0, 0)
        turn = cdr.make("geometry_msgs/msg/Quaternion", 0, 0, 0, 1)
        transform = cdr.make("geometry_msgs/msg/Transform", vector, turn)
        header = cdr.header(stamp_ns, "base")
        stamped = cdr.make("geometry_msgs/msg/TransformStamped", header, child, transform)
        return cdr.serialise(cdr.make(cdr.TF, [stamped]))

    bag = split_bag(tmp_path)
    bag.add_channel(channel_for("/tf_static", cdr.TF, latched=True))
    bag.add_channel(channel_for("/state", cdr.STRING, latched=True))
    bag.write(Message("/tf_static", 1, link("lidar", 1)))
    for stamp_ns in range(2, 400):
        bag.write(Message("/tf_static", stamp_ns, link("camera", stamp_ns)))
        bag.write(Message("/state", stamp_ns, text(str(stamp_ns))))
    bag.write(Message("/state", 2 * SECOND, text("later")))
    bag.close()
    assert held_by(tmp_path / "data_1.mcap") == [
        ("/tf_static", link("lidar", 1)),
        ("/tf_static", link("camera", 399)),
        ("/state", text("399")),
        ("/state", text("later")),
    ]
