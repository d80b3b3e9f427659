"""Small files that claim, or expand to, more than any sensor sends; and random damage."""

import bz2
import os
import random
import struct
import tracemalloc
from functools import cache

import lz4.frame
import pytest
import zstandard
from mcap.writer import Writer

from carla_sync.bags import bag_files, decompression
from carla_sync.bags.bag import Bag
from carla_sync.bags.window import Window
from carla_sync.errors import BadInputError, CarlaSyncError
from support.foreign_bags import CAMERA, MS, T0, drive, messages, run, steady, write_bag
from support.processes import cap_memory, in_a_child

MIB = 1 << 20
ROUNDS = 1000 if os.environ.get("CARLA_SYNC_SOAK") else 40


@cache
def zeros(codec, size):
    compress = {"zstd": zstandard.compress, "lz4": lz4.frame.compress, "bz2": bz2.compress}
    return compress[codec](bytes(size))


def zstd_bomb(size):
    """A frame that states no size, of blocks that each repeat a zero 131,072 times."""
    return b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10\x00" * (size >> 17) + b"\x01\x00\x00"


def mcap_with_message(path, data):
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start("ros2")
        schema = writer.register_schema("sensor_msgs/msg/Image", "ros2msg", b"")
        writer.add_message(writer.register_channel(CAMERA, "cdr", schema), T0, data, T0)
        writer.finish()
    return path


def with_chunk(path, codec, stored, stated):
    if path.suffix == ".mcap":
        body = struct.pack("<QQQII", 0, 0, stated, 0, len(codec)) + codec.encode()
        body += struct.pack("<Q", len(stored)) + stored
        path.write_bytes(b"\x89MCAP0\r\n" + struct.pack("<BQ", 6, len(body)) + body)
    else:
        fields = b"op=\5", b"compression=" + codec.encode(), b"size=" + struct.pack("<I", stated)
        head = b"".join(struct.pack("<I", len(field)) + field for field in fields)
        record = struct.pack("<I", len(head)) + head + struct.pack("<I", len(stored)) + stored
        path.write_bytes(b"#ROSBAG V2.0\n" + record)
    return path


@pytest.fixture
def peak_mib():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()


def test_a_message_of_64_gib_is_refused_by_the_limit(tmp_path, peak_mib):
    path = mcap_with_message(tmp_path / "a.mcap", zstd_bomb(64 << 30))
    with pytest.raises(BadInputError, match="limit of 512 MiB"):
        Bag(path)
    assert peak_mib() < 100


CHUNKS = [("a.mcap", "zstd"), ("a.mcap", "lz4"), ("a.bag", "lz4"), ("a.bag", "bz2")]


@pytest.mark.parametrize(("name", "codec"), CHUNKS)
def test_a_chunk_past_the_limit_is_refused(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(decompression, "MAX_EXPANDED_BYTES", MIB)
    path = with_chunk(tmp_path / name, codec, zeros(codec, 2 * MIB), 2 * MIB)
    assert "limit of 1 MiB" in run("inspect", path, code=2)


@pytest.mark.parametrize(("name", "codec"), CHUNKS)
@pytest.mark.parametrize("stated", [100, 2**31 - 1, 2**32 - 1])
def test_a_false_size_takes_no_memory_and_is_damage(tmp_path, peak_mib, name, codec, stated):
    with Bag(with_chunk(tmp_path / name, codec, zeros(codec, 2 * MIB), stated)) as bag:
        assert "1 damaged chunk" in bag.losses[0]
    assert peak_mib() < 40


@pytest.mark.parametrize("codec", ["zstd", "lz4", "bz2"])
def test_large_data_below_the_limit_comes_out_whole(monkeypatch, codec):
    monkeypatch.setattr(decompression, "_STEP_BYTES", 100_000)
    monkeypatch.setattr(decompression, "_HELD_UNMEASURED_BYTES", MIB)
    assert decompression.decompress(zeros(codec, 2 * MIB), codec.encode(), None) == bytes(2 * MIB)


def test_a_file_that_is_a_bomb_does_not_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(bag_files, "MAX_EXPANDED_BYTES", MIB)
    (tmp_path / "a.mcap.zstd").write_bytes(zstd_bomb(256 * MIB))
    assert "2,000 times its size" in run("inspect", tmp_path / "a.mcap.zstd", code=2)


def small_bag(folder, storage, compression=None):
    streams = {CAMERA: steady(10, 3), "/points": steady(10, 3), "/imu": steady(10, 3)}
    path = write_bag(folder, drive(streams, storage), storage, compression, chunk_bytes=2000)
    return path if path.is_file() else next(path.glob("drive*"))


def read_all(path, window=None):
    with Bag(path, window=window) as bag:
        found = {name: [bytes(m.data) for m in bag.messages(name)] for name in bag.topics}
        return found, bag.losses


def test_a_database_cut_anywhere_says_so_and_gives_only_true_messages(tmp_path):
    built = messages("sqlite3")
    stamps_ns = range(T0, T0 + 30 * MS, MS)
    stored = [(CAMERA, t, built.compressed(t, "png", b"\xff" * (t % 7 * 900))) for t in stamps_ns]
    file = next(write_bag(tmp_path, stored, "sqlite3").glob("*.db3"))
    whole, (true, _) = file.read_bytes(), read_all(file)
    for size in [16, 50, 100, 4096, len(whole) - 1, *range(1000, len(whole), 2777)]:
        file.write_bytes(whole[:size])
        found, losses = read_all(file)
        assert "cut off" in losses[0], size
        assert found.get(CAMERA, []) == true[CAMERA][: len(found.get(CAMERA, []))], size


@pytest.mark.parametrize("window", [None, Window(0, 10**10)])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_ros1_bag_that_holds_less_than_its_index_says_so(tmp_path, compression, window):
    file = small_bag(tmp_path, "ros1", compression)
    assert not read_all(file, window)[1]
    data = bytearray(file.read_bytes())
    if compression:  # the last chunk's only block now claims to go on
        start = data.rindex(b"\x04\x22\x4d\x18")
        data[start + (16 if data[start + 4] & 8 else 8)] += 16
    else:  # the last message becomes a record of no known kind
        data[data.rindex(b"op=\2") + 3] = 0x42
    file.write_bytes(data)
    found, (loss,) = read_all(file, window)
    assert f"{sum(map(len, found.values()))} of 90 messages" in loss


def test_a_database_page_that_has_lost_a_row_says_so(tmp_path):
    file = small_bag(tmp_path, "sqlite3")
    data = bytearray(file.read_bytes())
    leaves = [at for at in range(0, len(data), 4096) if data[at] == 13]
    data[leaves[-1] + 4] -= 1  # its count of rows
    file.write_bytes(data)
    assert "after 89 messages (its index lists 90 messages)" in read_all(file)[1][0]


def mangled(whole, rng):
    data = bytearray(whole)
    used = [at for at in rng.sample(range(len(data)), min(len(data), 2000)) if data[at]]
    for at in used[: rng.choice([1, 1, 3, 20])]:
        patch = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, b"\x7f", bytes(8)])
        data[at : at + len(patch)] = patch
    return data[: rng.randrange(len(data))] if rng.random() < 0.2 else data


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        *(("ros1", compression) for compression in (None, "bz2", "lz4")),
        *(("sqlite3", compression) for compression in (None, "message")),
        *(("mcap", compression) for compression in (None, "file", "message", "storage")),
    ],
)
def test_no_damage_gives_a_traceback_or_a_hang_under_a_memory_cap(tmp_path, storage, compression):
    file = small_bag(tmp_path, storage, compression)
    whole = file.read_bytes()

    def fuzz():
        cap_memory(256 * MIB)
        for seed in range(ROUNDS):
            file.write_bytes(mangled(whole, random.Random(seed)))
            for window in (None, Window(0, 10**9)):
                try:
                    read_all(file, window)
                except CarlaSyncError:
                    pass
                except Exception as error:
                    raise AssertionError(f"seed {seed}") from error

    assert in_a_child(fuzz, timeout_s=600) == 0
