"""Folders of several files: their names, their metadata, their repeats and what they cost."""

import sqlite3

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import Writer

from carla_sync.bags import bag_files
from carla_sync.bags.bag import Bag
from carla_sync.bags.message_table import MessageTable
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    MS,
    T0,
    Unpacked,
    inspected,
    messages,
    run,
    write_bag,
)

BUILT = messages()
LYRICAL = "{0}_drive_2026_05_01-10_{0:02}_00.mcap"
NAMES = [LYRICAL, "drive_2023-11-14-10-{0:02}-00_{0}.mcap"]


def write_mcap(path, records, encoding="cdr"):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        writer, channels = Writer(file, chunk_size=500), {}
        writer.start("ros2")
        for topic, receive_ns, message in records:
            if topic not in channels:
                schema = writer.register_schema(message.__msgtype__, "ros2msg", b"")
                channels[topic] = writer.register_channel(topic, encoding, schema)
            writer.add_message(channels[topic], receive_ns, BUILT.serialise(message), receive_ns)
        writer.finish()
    return path


def ticks(numbers, latency_ns=0, shade=lambda number: number):
    """A LiDAR, and a camera with no stamps whose images differ only after their first kilobyte."""
    for number in numbers:
        time_ns, pixels = T0 + number * 100 * MS, np.zeros((2, 1100), np.uint8)
        pixels[1] = shade(number) % 256
        yield LIDAR, time_ns + latency_ns, BUILT.cloud(time_ns)
        yield CAMERA, time_ns + latency_ns, BUILT.image(0, pixels)


def splits(folder, name, count=3, length=20, **options):
    for number in range(count):
        stored = ticks(range(number * length, (number + 1) * length), **options)
        write_mcap(folder / name.format(number), stored)
    return folder


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shade", [lambda number: number, lambda _: 0], ids=["moving", "still"])
def test_files_that_follow_each_other_lose_nothing(tmp_path, name, shade):
    with Bag(splits(tmp_path, name, shade=shade)) as bag:
        assert [(len(topic), topic.repeats) for topic in bag.topics.values()] == [(60, 0)] * 2
        assert bag.losses == []


@pytest.mark.parametrize("latency_ns", [0, 3 * MS])
@pytest.mark.parametrize("shade", [lambda number: number, lambda _: 0], ids=["moving", "still"])
def test_what_two_recorders_both_hold_is_read_once_and_counted(tmp_path, latency_ns, shade):
    write_mcap(tmp_path / "bag" / "a.mcap", ticks(range(40), shade=shade))
    write_mcap(tmp_path / "bag" / "b.mcap", ticks(range(25, 60), latency_ns, shade))
    said = run("rewrite", tmp_path / "bag", "-o", tmp_path / "new")
    assert f"{CAMERA}: left out 15 messages" in said
    with (tmp_path / "new" / "data_0.mcap").open("rb") as file:
        copied = [message for _, _, message in make_reader(file).iter_messages([CAMERA])]
    assert [message.data[-10] for message in copied] == list(map(shade, range(60)))
    findings = inspected(tmp_path / "bag")["findings"]
    assert [finding["count"] for finding in findings if finding["code"] == "repeats"] == [15, 15]


def test_two_drives_whose_images_only_start_alike_are_refused(tmp_path):
    for name, first in (("a", 0), ("b", 100)):
        stored = ticks(range(40), shade=lambda number, first=first: first + number)
        write_mcap(tmp_path / "bag" / f"{name}.mcap", stored)
    assert "not one drive" in run("rewrite", tmp_path / "bag", "-o", tmp_path / "new", code=2)


@pytest.mark.parametrize(
    ("name", "absent"), [(NAMES[0], "1_drive_*.mcap"), (NAMES[1], "drive_*_1.mcap")]
)
def test_an_absent_split_is_found_whatever_the_dates(tmp_path, name, absent):
    (splits(tmp_path, name) / name.format(1)).unlink()
    with Bag(tmp_path) as bag:
        assert bag.losses == [f"{absent} is one of this bag's numbered files, but absent"]


def test_recover_takes_lyricals_splits_in_order_and_refuses_another_recordings(tmp_path):
    last = splits(tmp_path, LYRICAL, count=12, length=2) / LYRICAL.format(11)
    last.write_bytes(last.read_bytes()[:-30])
    stray = write_mcap(tmp_path / "3_drive_2026_06_01-10_00_00.mcap", ticks([900]))
    assert stray.name in run("recover", tmp_path, code=2)
    stray.unlink()
    moved = (tmp_path / LYRICAL.format(4)).rename(tmp_path / "elsewhere")
    assert "lacks 4_drive_*.mcap" in run("recover", tmp_path, code=2)
    moved.rename(tmp_path / LYRICAL.format(4))
    run("recover", tmp_path)
    listed = bag_files.read_metadata(tmp_path)
    assert listed["relative_file_paths"] == list(map(LYRICAL.format, range(12)))
    assert listed["message_count"] == 48


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_files_side_by_side_are_each_opened_twice_at_most(tmp_path, monkeypatch):
    times_ns = range(T0, T0 + 3000 * MS, 100 * MS)
    for sensor in range(9):
        stored = [(f"/s{sensor}", time_ns, BUILT.cloud(time_ns)) for time_ns in times_ns]
        write_mcap(tmp_path / "bag" / f"sensor{sensor}.mcap", stored)
    opened = counted(monkeypatch, bag_files, "_open")
    assert "270 messages" in run("rewrite", tmp_path / "bag", "-o", tmp_path / "new")
    assert len(opened) <= 2 * 9


def test_dated_splits_are_compared_only_near_their_seams(tmp_path, monkeypatch):
    splits(tmp_path, NAMES[1], count=5, length=50)
    opened, read = (
        counted(monkeypatch, bag_files, "_open"),
        counted(monkeypatch, MessageTable, "read"),
    )
    Bag(tmp_path).close()
    # Only the unstamped camera's, for a second on either side of four seams.
    assert len(opened) <= 2 * 5 and len(read) <= 4 * 2 * 11


def test_a_metadata_file_that_is_cut_anywhere_costs_no_message(tmp_path):
    folder = splits(tmp_path / "bag", "drive_{}.mcap", length=2)
    run("recover", folder)
    whole = (metadata := folder / "metadata.yaml").read_bytes()
    for size in range(0, len(whole), 7):
        metadata.write_bytes(whole[:size])
        with Bag(folder) as bag:
            assert ([*map(len, bag.topics.values())], bag.losses) == ([6, 6], []), whole[:size]
    for number, size in enumerate([0, whole.index(b"drive_1"), whole.index(b"drive_1") + 3]):
        metadata.write_bytes(whole[:size])
        assert "12 messages" in run("rewrite", folder, "-o", tmp_path / str(number))
        run("recover", folder)
        assert metadata.read_bytes() == whole
        assert (folder / f"metadata.yaml.damaged{number or ''}").read_bytes() == whole[:size]


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_ros_messages_whose_serialisation_is_not_named_are_read(tmp_path, storage):
    stored = [record for record in ticks(range(4)) if record[0] == LIDAR]
    if storage == "mcap":
        bag = write_mcap(tmp_path / "a.mcap", stored, encoding="")
    else:
        bag = next(write_bag(tmp_path, stored, storage).glob("*.db3"))
        with sqlite3.connect(bag) as database:
            database.execute("UPDATE topics SET serialization_format = ''")
        database.close()
    assert Unpacked(bag, tmp_path / "out").summary["frames"] == 4
    assert "4 messages" in run("rewrite", bag, "-o", tmp_path / "new")
