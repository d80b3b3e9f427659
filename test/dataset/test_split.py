import json
import math
import pickle
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from carla_sync import api
from carla_sync.api import BadInputError, LossWarning, open_dataset
from carla_sync.dataset.split import Split, held_out
from carla_sync.export.nuscenes import dataset as nuscenes
from support.drives import export, pose
from support.foreign_bags import T0, drive, messages, ring, run, steady, write_bag
from support.rigs import make_rig, sensor
from support.streets import Recording, ns
from support.worlds import record, scene, straight


@pytest.mark.parametrize(
    ("count", "share", "expected"),
    [(10, 0.2, 2), (10, 0, 0), (10, 0.01, 1), (10, 0.99, 9), (2, 0.2, 1), (1, 0.5, 0)],
)
def test_a_share_holds_out_at_least_one_and_never_all(count, share, expected):
    assert held_out(count, share) == expected


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """Three seeds in two runs, with the seed changing fastest. Each run has 6 frames."""
    folder, runs = tmp_path_factory.mktemp("campaign"), []
    for name, values in {"noon": {}, "rain": {"weather": "HardRainNoon", "walkers": 3}}.items():
        for seed in (1, 2, 3):
            rig = make_rig(sensor("lidar"), sensor("rgb"), seed=seed, duration=0.6, **values)
            record(folder / f"{name}{seed}", rig)
            runs.append({"name": f"{name}{seed}", "values": {}, "failures": []})
    content = {"format_version": 1, "fingerprint": "", "simulator": "builtin", "runs": runs}
    (folder / "campaign.json").write_text(json.dumps(content))
    return folder


def table(folder, name, version="v1.0-trainval"):
    return json.loads((folder / version / f"{name}.json").read_text())


def test_nuscenes_names_and_times_keep_drives_apart(campaign, tmp_path):
    report = export("nuscenes", tmp_path, campaign)
    # The first of the devkit's lists are 1, 2, 4, 5 and 3, 12.
    numbers = {bag["bag"]: int(bag["scene"][6:]) for bag in report["bags"]}
    assert numbers == {"noon1": 1, "rain1": 2, "noon2": 4, "rain2": 5, "noon3": 3, "rain3": 12}
    assert table(tmp_path, "splits")["custom_val"] == ["scene-0003", "scene-0012"]
    in_time = [
        s["scene_token"] for s in sorted(table(tmp_path, "sample"), key=lambda s: s["timestamp"])
    ]
    assert in_time == [scene["token"] for scene in table(tmp_path, "scene") for _ in range(2)]
    starts_us = [sample["timestamp"] for sample in table(tmp_path, "sample")[::2]]
    for bag, start_us in zip(report["bags"], starts_us, strict=True):
        poses = table(tmp_path, f"{bag['scene']}_pose", "can_bus")
        assert poses[0]["utime"] == start_us == starts_us[0] + bag["time_shift_ns"] // 1000
    files = [record["filename"] for record in table(tmp_path, "sample_data", "v1.0-test")]
    assert len(files) == 2 and all((tmp_path / file).exists() for file in files)


def test_more_scenes_than_names_are_refused_at_once(campaign, tmp_path, monkeypatch):
    assert [len(set(nuscenes.scene_names(side))) for side in ("train", "val")] == [700, 150]
    monkeypatch.setitem(nuscenes._NUMBERS, "val", "3")
    said = run("export", campaign, "--format", "nuscenes", "-o", tmp_path, code=2)
    assert "need 4 and 2" in said and "--val-share" in said


@pytest.mark.parametrize("layout", ["kitti", "coco", "yolo"])
def test_runs_named_one_by_one_are_grouped_by_drive_too(campaign, tmp_path, layout):
    names = "noon1", "noon2", "rain2", "rain1"
    report = export(layout, tmp_path, *(campaign / name for name in names))
    assert [bag["bag"] for bag in report["bags"]] == ["noon1", "rain1", "noon2", "rain2"]
    assert report["splits"]["train"] == report["splits"]["val"] == 12


def test_one_drive_in_two_weathers_has_no_validation_set(campaign, tmp_path):
    copy = shutil.copytree(campaign, tmp_path / "runs", ignore=shutil.ignore_patterns("*n[23]"))
    said = run("export", copy, "--format", "kitti", "-o", tmp_path / "out")
    assert "same drive" in said and "4 unfinished runs of 6" in said
    assert not (tmp_path / "out/ImageSets/val.txt").read_text()
    assert len(json.loads((tmp_path / "out/export.json").read_text())["warnings"]) == 2
    with pytest.raises(BadInputError, match="same drive"):
        open_dataset(copy, split="val")
    with pytest.warns(LossWarning, match="unfinished"), open_dataset(copy) as dataset:
        assert len(dataset) == 12


ROUTE, OTHER_ROUTE = [[120, 4], [160, 55]], [[0, 4]]


def through(*corners):
    """Gives the places of a drive from corner to corner, about every 20 m."""
    legs = (np.linspace(a, b, int(math.dist(a, b) / 20) + 2)[1:] for a, b in pairwise(corners))
    return np.vstack([corners[:1], *legs])


def driven(folder, places_m, day, world="map", has_gnss=False):
    recording, built = Recording(), messages()
    for step, (x, y) in enumerate(places_m):
        time_s = 86_400 * day + step
        recording.link(time_s, world, "base_link", pose((x, y, 0)))
        recording.cloud(time_s)
        if has_gnss:  # a degree is 111 km northwards, and half of that eastwards at 60 degrees
            status = built.make("sensor_msgs/NavSatStatus", 0, 1)
            place = 60 + y / 111_195, 10 + x / 55_597, 30.0 * day
            header = built.header(ns(time_s), "gps")
            fix = built.make("sensor_msgs/NavSatFix", header, status, *place, np.zeros(9), 0)
            recording.records.append(("/fix", ns(time_s), fix))
    recording.records[:2] = [(t, ns(86_400 * day), m) for t, _, m in recording.records[:2]]
    return recording.write(folder)


def simulated(campaign, folder, places_m, simulator="carla", town="Town01", **scenario):
    bag = driven(folder, places_m, 0)
    sidecar = json.loads((campaign / "noon1/metadata.json").read_text())
    sidecar["rig"]["scenario"] |= scenario
    sidecar |= {"simulator": simulator, "seed": scenario["seed"], "map": town}
    (bag / "metadata.json").write_text(json.dumps(sidecar))
    return bag


EAST, FAR = through((0, 0), (200, 0)), through((0, 500), (200, 500))


@pytest.mark.parametrize(
    ("simulator", "first", "second", "path", "is_one_drive"),
    [
        ("carla", {"seed": 1, "route": ROUTE}, {"seed": 2, "route": ROUTE}, EAST, True),
        ("carla", {"seed": 1, "route": ROUTE}, {"seed": 1, "route": OTHER_ROUTE}, FAR, False),
        ("carla", {"seed": 1}, {"seed": 2}, FAR, False),
        ("carla", {"seed": 1, "spawn_point": 3}, {"seed": 2, "spawn_point": 3}, EAST, True),
        ("carla", {"seed": 1}, {"seed": 2}, through((150, 3.5), (100, 3.5)), True),
        ("carla", {"seed": 1}, {"seed": 2, "town": "Town02"}, EAST, False),
        ("builtin", {"seed": 1, "spawn_point": 3}, {"seed": 1, "route": ROUTE}, FAR, True),
        ("builtin", {"seed": 1, "route": ROUTE}, {"seed": 2, "route": ROUTE}, EAST, False),
    ],
)
def test_only_what_moves_the_ego_elsewhere_makes_another_drive(
    campaign, tmp_path, simulator, first, second, path, is_one_drive
):
    one = simulated(campaign, tmp_path / "a", EAST, simulator, **first)
    split = Split([one, simulated(campaign, tmp_path / "b", path, simulator, **second)])
    assert [side for _, side in split.bags] == ["train", "train" if is_one_drive else "val"]
    assert is_one_drive or split.overlap.share == 0


def test_runs_that_part_soon_after_one_spawn_point_stay_together(campaign, tmp_path):
    paths = [through((0, 0), (10, 0), (10, y)) for y in (300, -300)]
    bags = [
        simulated(campaign, tmp_path / str(seed), path, seed=seed)
        for seed, path in enumerate([paths[0], FAR, paths[1]])
    ]
    assert sides(*bags) == ["train", "val", "train"]


@pytest.mark.parametrize("is_unpacked", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "train"), ({"world": "odom", "has_gnss": True}, "train"), ({"world": "odom"}, "val")],
    ids=["in a map", "by GNSS", "odometry says nothing"],
)
def test_a_real_street_on_another_day_is_the_same_drive(tmp_path, options, expected, is_unpacked):
    bags = [
        driven(tmp_path / str(n), path, n, **options) for n, path in enumerate([EAST, FAR, EAST])
    ]
    if is_unpacked:
        topics = ("--topic", "/fix") if "has_gnss" in options else ()
        run("unpack", bags[2], "-o", tmp_path / "pairs", *topics)
        bags[2] = tmp_path / "pairs"
    assert sides(*bags)[::2] == ["train", expected]
    assert Split(bags).overlap.share == (0 if expected == "train" else None)


def test_a_chain_of_drives_is_cut_and_export_json_says_what_overlaps(campaign, tmp_path):
    """Each 200 m long, and sharing 60 m with the next."""
    paths = [through((140 * n, 0), (140 * n + 200, 0)) for n in range(5)]
    split = Split([driven(tmp_path / str(n), path, n) for n, path in enumerate(paths)])
    assert [side for _, side in split.bags] == ["train"] * 4 + ["val"]
    assert split.overlap.share == pytest.approx((60 + 5) / 200, abs=0.01)
    assert [note.code for note in split.warnings] == ["paths-overlap"]
    report = export("kitti", tmp_path / "out", campaign / "noon1", campaign / "noon2")
    assert report["overlap"] == {"within_m": 5, "share": 0, "bags": {str(campaign / "noon2"): 0}}
    assert [bag["split"] for bag in report["bags"]] == ["train", "val"]


@pytest.mark.parametrize("storage", ["ros1", "mcap", "sqlite3"])
def test_the_parts_of_a_split_bag_stay_on_one_side(tmp_path, storage):
    bags = {}
    for start_s in (0, 63, 60, 66):
        records = drive({"/points": steady(2, 3, phase_ms=1000 * start_s)}, storage)
        bag = write_bag(tmp_path / str(start_s), records, storage)
        bags[bag] = "val" if start_s else "train"
    assert dict(Split(list(bags)).bags) == bags


def bag_of(folder, start_s, end_s, *, clock_ns=0, points=4, storage="mcap", more=()):
    times_ns = steady(2, end_s - start_s, phase_ms=1000 * start_s)[0] + clock_ns
    built = messages(storage)
    records = [("/points", t, built.cloud(t, ring(points))) for t in times_ns]
    return write_bag(folder, [*more, *records], storage)


def sides(*bags):
    found = dict(Split(bags).bags)
    return [found[bag] for bag in bags]


@pytest.mark.parametrize(
    "spans_s",
    [[(60, 70), (60, 70)], [(60, 70), (65, 80)], [(60, 90), (65, 70), (80, 85)]],
    ids=["recorded twice", "cut with an overlap", "two excerpts and the whole"],
)
def test_bags_of_the_same_time_are_one_drive(tmp_path, spans_s):
    bags = [bag_of(tmp_path / str(n), *span, points=4 + n) for n, span in enumerate(spans_s)]
    assert sides(bag_of(tmp_path / "other", 0, 10), *bags) == ["train"] + ["val"] * len(bags)


def test_a_bag_with_no_index_or_a_stray_time_keeps_its_place(tmp_path):
    latched = [("/tf_static", 0, messages().tf(0, "base_link", "lidar", (0, 0, 1)))]
    first = bag_of(tmp_path / "first", 0, 10)
    whole = bag_of(tmp_path / "whole", 60, 70, more=latched)
    (cut := next(bag_of(tmp_path / "cut", 65, 80).glob("*.mcap"))).write_bytes(
        cut.read_bytes()[:-40]
    )
    assert sides(first, whole, cut) == ["train", "val", "val"]


def test_clocks_that_start_at_zero_join_only_bags_that_share_messages(tmp_path):
    spans_s = {"other": (1, 20, 5), "whole": (1, 20, 4), "excerpt": (5, 10, 4)}
    bags = [
        bag_of(tmp_path / name, start_s, end_s, clock_ns=-T0, points=points)
        for name, (start_s, end_s, points) in spans_s.items()
    ]
    assert sides(*bags) == ["train", "val", "val"]


def test_many_bags_are_reported_in_one_table(campaign, tmp_path):
    said = run("export", campaign, "--format", "kitti", "-o", tmp_path)
    (row,) = (line for line in said.splitlines() if line.startswith("/carla/ego_vehicle/lidar"))
    assert row.split()[1:] == ["36"] and said.count("image_2 is rgb") == 1


def test_a_campaign_opens_as_one_dataset_with_that_split(campaign, monkeypatch):
    monkeypatch.setattr(api.dataset, "_MOST_OPEN", 2)
    with open_dataset(campaign) as whole, open_dataset(campaign, split="val") as val:
        frames = list(whole)
        assert len(frames) == 36 and [frame.split for frame in frames].count("train") == 24
        assert [frame.run for frame in val] == ["noon3"] * 6 + ["rain3"] * 6
        assert np.array_equal(val[-1].image(), frames[-1].image())
        with pickle.loads(pickle.dumps(whole)) as copy, open_dataset(campaign / "noon1") as first:
            assert np.array_equal(copy[2].cloud(), first[2].cloud())
            assert np.array_equal(frames[2].cloud(), first[2].cloud())  # closed since


def test_a_campaign_keeps_only_one_run_open(campaign):
    with open_dataset(campaign) as dataset:
        images = [dataset[index].image() for index in (0, 7, 30, 0)]
        files = [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    assert sum(campaign in file.parents for file in files) == 1
    assert np.array_equal(images[0], images[-1])


def test_one_bag_is_cut_with_a_second_between_the_sides(street, tmp_path):
    export("kitti", tmp_path, street.folder, "--every", 2)
    train, val = (
        (tmp_path / f"ImageSets/{name}.txt").read_text().split() for name in ("train", "val")
    )
    assert (list(map(int, train)), list(map(int, val))) == ([*range(16)], [*range(20, 25)])


@pytest.mark.parametrize(
    ("place_m", "training"),
    [(lambda t: 9 * min(t, 1), 7), (lambda t: 9 * (t % 2.05), 13), (lambda t: 0, 0)],
    ids=["it waits at a light", "it comes round again", "it never moves"],
)
def test_no_training_frame_is_where_validation_is(tmp_path, place_m, training):
    rig = make_rig(sensor("lidar", {"points_per_second": 1600}), duration=4)
    record(tmp_path / "in", rig, scene(ego=lambda t: straight(0, place_m(t))(0)))
    with open_dataset(tmp_path / "in") as dataset:
        train, val = ([f.pose()[0, 3] for f in dataset if f.split == s] for s in ("train", "val"))
    if training:
        assert abs(np.subtract.outer(train, val)).min() >= 2 and len(train) == training
    else:
        assert (len(train), len(val)) == (40, 0)
