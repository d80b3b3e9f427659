"""What must hold for a recording after a kill, or after damage."""

import os
import random
import shutil
import struct
from contextlib import suppress

import zstandard
from click.testing import CliRunner
from mcap.exceptions import McapError
from mcap.reader import make_reader
from mcap.records import Message
from mcap.stream_reader import StreamReader

from carla_sync.bags.bag import Bag
from carla_sync.cli.main import main
from carla_sync.errors import CarlaSyncError
from carla_sync.recording import recovery
from support.recordings import LATCHED, Recorded


def recover(folder):
    return CliRunner().invoke(main, ["recover", str(folder)])


def assert_recovers_to_a_prefix(folder, whole):
    """Each topic is the start of an unbroken run's, so there is no hole."""
    result = recover(folder)
    assert result.exit_code == 0, result.output
    assert "The data ends at" in result.output
    recorded = Recorded(folder)
    recorded.assert_accounted_for()
    for topic, messages in recorded.raw.items():
        if topic not in LATCHED:
            assert messages == whole.raw[topic][: len(messages)], topic
    for row in recorded.table():
        assert int(row["stamp_ns"]) in recorded.stamps(row["topic"])
    assert len({row["frame"] for row in recorded.table()}) == recorded.sidecar["sync"]["frames"]
    return recorded


def messages_in_whole_chunks(path):
    count = 0
    with path.open("rb") as file, suppress(McapError, struct.error, zstandard.ZstdError):
        for found in StreamReader(file).records:
            count += isinstance(found, Message)
    return count


def stored_in(path):
    with path.open("rb") as file:
        found = make_reader(file, validate_crcs=True).iter_messages()
        return {(s.name, s.data, c.topic, m.log_time, m.data) for s, c, m in found}


def assert_changed_bytes_are_reported(whole, folder):
    """By the reader, and by `recover`, which must keep only true messages. Payloads are most of a
    file, so half of the changes aim at what lies around them."""
    data, true = (whole / "data_0.mcap").read_bytes(), stored_in(whole / "data_0.mcap")
    with (whole / "data_0.mcap").open("rb") as file:
        chunks = make_reader(file).get_summary().chunk_indexes
    ends = [0, *(chunk.chunk_start_offset + chunk.chunk_length for chunk in chunks)]
    starts = [*(chunk.chunk_start_offset + 80 for chunk in chunks), len(data)]
    around = [range(*span) for span in zip(ends, starts, strict=True)]
    around.append(range(len(data) - 40, len(data)))
    rng = random.Random(0)
    for number in range(1000 if os.environ.get("CARLA_SYNC_SOAK") else 16):
        at = rng.choice(rng.choice(around) if number % 2 else range(len(data)))
        changed = bytearray(data)
        changed[at] ^= rng.randrange(1, 256)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(whole, folder)
        (folder / "data_0.mcap").write_bytes(changed)
        with suppress(CarlaSyncError), Bag(folder) as bag:
            assert bag.losses, at
        assert recovery.recover(folder).notes, at
        kept = stored_in(folder / "data_0.mcap")
        assert kept <= true, at
        assert kept == true or (folder / "data_0.mcap.damaged").read_bytes() == changed, at
