"""A dataset gives the same values in a DataLoader's workers, whether forked or spawned."""

import pickle
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from support.foreign_bags import MS, T0, messages, ring, run, write_bag
from support.processes import in_forks

COUNT = 40
WITH_IMU = Matching(topics=["/points", "/imu"])
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def numbered_bag(folder, storage="mcap", compression=None, numbers=range(COUNT)):
    """Frame n has a cloud of n + 1 points, and an IMU that turns at n rad/s."""
    built, records = messages(storage), []
    for number in numbers:
        at_ns = T0 + number * 100 * MS
        imu = built.imu(at_ns)
        imu.angular_velocity.x = float(number)
        records += [("/points", at_ns, built.cloud(at_ns, ring(number + 1))), ("/imu", at_ns, imu)]
    return write_bag(folder, records, storage, compression, chunk_bytes=2000)


def read_shuffled(dataset, seed):
    for number in np.random.default_rng(seed).integers(COUNT, size=600):
        frame = dataset[number]
        assert frame.cloud().size == number + 1 and number in frame.sample("imu").values()


@pytest.mark.parametrize(
    ("storage", "compression"),
    [("mcap", None), ("mcap", "file"), ("sqlite3", None), ("sqlite3", "file"), ("ros1", "lz4")],
)
def test_forked_workers_read_their_own_frames(tmp_path, monkeypatch, storage, compression):
    # Small messages are kept in a scratch file only once there are many.
    monkeypatch.setattr("carla_sync.bags.message_table._ASIDE_IN_MEMORY_BYTES", 1)
    with open_dataset(numbered_bag(tmp_path, storage, compression), matching=WITH_IMU) as dataset:
        in_forks(read_shuffled, dataset)


def test_forked_workers_read_a_database_that_still_has_its_log(tmp_path):
    (file,) = numbered_bag(tmp_path, "sqlite3").glob("*.db3")
    with closing(sqlite3.connect(file, isolation_level=None)) as recorder:
        recorder.execute("PRAGMA journal_mode = WAL")
        recorder.execute("UPDATE messages SET timestamp = timestamp + 1")
        with open_dataset(file, matching=WITH_IMU) as dataset:
            in_forks(read_shuffled, dataset)


@pytest.mark.parametrize("every", [1, 3])
def test_a_pickled_folder_keeps_its_frames_when_one_is_deleted(tmp_path, every):
    run("unpack", numbered_bag(tmp_path), "-o", tmp_path / "pairs")
    with open_dataset(tmp_path / "pairs", matching=Matching(every=every)) as dataset:
        dataset[0].pose()
        pickled = pickle.dumps(dataset)
    (tmp_path / f"pairs/pointcloud/points/{every:06d}.pcd").unlink()
    with pickle.loads(pickled) as copy:
        assert [copy[n].cloud().size for n in (0, 2, -1)] == [1, 2 * every + 1, COUNT]
        with pytest.raises(BadInputError, match=f"{every:06d}.pcd"):
            copy[1].cloud()


def test_a_pickled_bag_that_has_changed_is_refused(tmp_path):
    with open_dataset(bag := numbered_bag(tmp_path)) as dataset:
        pickled = pickle.dumps(dataset)
    shutil.rmtree(bag)
    numbered_bag(tmp_path, numbers=range(1, COUNT + 1))
    with pytest.raises(BadInputError, match="has changed since"):
        pickle.loads(pickled)[0]
