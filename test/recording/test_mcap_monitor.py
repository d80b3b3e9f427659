"""The monitor follows the mcap package's writer here. test/nodes/test_storage.py uses rosbag2."""

import random
from contextlib import closing, suppress

import pytest
from mcap.records import Chunk, DataEnd
from mcap.stream_reader import StreamReader
from mcap.writer import CompressionType, Writer

from carla_sync.messages import cdr
from carla_sync.recording.mcap_monitor import CHUNK_BYTES, McapMonitor
from carla_sync.recording.mcap_tail import McapFileWithTail, scratch_folder
from carla_sync.recording.rosbag2_metadata import channel_for, read_facts
from support.processes import wait_until

COMPRESSIONS = [CompressionType.NONE, CompressionType.ZSTD]


def payloads(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 300, 40_000, CHUNK_BYTES - 31, CHUNK_BYTES, 3 * CHUNK_BYTES]
    return [rng.randbytes(size // 2).ljust(size) for size in rng.choices(sizes, k=30)]


def start_file(file, compression, checksums=False):
    writer = Writer(
        file, CHUNK_BYTES, compression, enable_crcs=checksums, enable_data_crcs=checksums
    )
    writer.start("ros2", "test")
    writer.register_channel("/text", "cdr", writer.register_schema(cdr.STRING, "ros2msg", b""))
    return writer


def whole_file(path, messages, compression, checksums=False):
    with path.open("wb") as file:
        writer = start_file(file, compression, checksums)
        for number, data in enumerate(messages):
            writer.add_message(1, number, data, number)
        writer.finish()
    return path.read_bytes()


def monitor_of(path):
    scratch_folder(path).mkdir(exist_ok=True)
    return McapMonitor(path, {"/text": channel_for("/text", cdr.STRING)}, 1 << 20)


def follow(path, content, messages):
    path.write_bytes(b"")
    monitor = monitor_of(path)
    monitor.stop()
    for number, data in enumerate(messages):
        monitor.expect("/text", number, data)
    path.write_bytes(content)
    monitor.finish()


def checksums_in(path):
    with path.open("rb") as file:
        found = list(StreamReader(file, emit_chunks=True).records)
    chunks = [record.uncompressed_crc for record in found if isinstance(record, Chunk)]
    return chunks, [record.data_section_crc for record in found if isinstance(record, DataEnd)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("seed", range(3))
def test_the_checksums_are_those_that_the_mcap_package_computes(tmp_path, compression, seed):
    path, messages = tmp_path / "a.mcap", payloads(seed)
    whole_file(tmp_path / "expected.mcap", messages, compression, checksums=True)
    follow(path, whole_file(path, messages, compression), messages)
    assert checksums_in(path) == checksums_in(tmp_path / "expected.mcap")


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_bytes_that_are_missing_anywhere_are_an_error(tmp_path, compression):
    path, messages, rng = tmp_path / "a.mcap", payloads(0), random.Random(0)
    content = whole_file(path, messages, compression)
    for _ in range(20):
        start = rng.randrange(8, len(content) - 10_000)
        end = start + rng.choice([1, 31, 4096, len(content)])
        with suppress(OSError):
            follow(path, content[:start] + content[end:], messages)
            # A hole as long as a message index still parses, and the check on closing finds it.
            assert end - start == 31 and read_facts(path) is None


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_the_tail_continues_a_file_wherever_it_was_cut_off(tmp_path, compression):
    path, rng = tmp_path / "a.mcap", random.Random(0)
    messages = [rng.randbytes(size) for size in (2 * CHUNK_BYTES, 900, 800, 700, 600, CHUNK_BYTES)]
    with path.open("wb", buffering=0) as file:
        writer, monitor = start_file(file, compression), monitor_of(path)
        for number, data in enumerate(messages):
            if number == 5:
                wait_until(lambda: read(path) == messages[:5])
                monitor.stop()
                saved_at = path.stat().st_size
            monitor.expect("/text", number, data)
            writer.add_message(1, number, data, number)
    content = path.read_bytes()
    for size in range(saved_at, saved_at + 4000, 97):
        path.write_bytes(content[:size])
        assert read(path) == messages[:5]
    path.write_bytes(content)
    assert read(path) == messages


def read(path):
    with closing(McapFileWithTail(path)) as file:
        return [bytes(file.read(found.place)) for found in file.scan()]
