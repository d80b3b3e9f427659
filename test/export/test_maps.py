"""The recorded map in the exports and the API."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely

from carla_sync.api import BadInputError, open_dataset
from carla_sync.simulation.builtin import roads
from support import drives
from support.drives import export
from support.foreign_bags import T0, messages, run, write_bag
from support.recordings import cloud, moved, xyz
from support.rigs import make_rig, sensor
from support.streets import POINTS
from support.towns import fork
from support.worlds import record, scene, straight

DEVKIT = Path(__file__).parents[2] / ".envs/devkit/bin/python"
# Cityscapes' class ids.
ROAD, SIDEWALK = 0, 1


def in_town(folder, text, y=0):
    """Drives along the middle of the fork's right lane, from x = 40."""
    simulator = scene(ego=straight(5, 40, 2 - y))
    start = simulator.start
    simulator.start = lambda *arguments: replace(start(*arguments), opendrive=text)
    rig = make_rig(sensor("lidar", {"points_per_second": 8000}), sensor("rgb"), duration=0.1)
    return record(folder, rig, simulator).folder


@pytest.fixture(scope="module")
def towns(tmp_path_factory):
    """Six towns that overlap, of which the first is driven twice."""
    top = tmp_path_factory.mktemp("towns")
    bags = [in_town(top / f"run{n}", fork(y), y) for n, y in enumerate((0, 3, 6, 9, 12, 15, 0))]
    return top / "set", export("nuscenes", top / "set", *bags)["bags"]


@pytest.fixture(scope="module")
def turn(tmp_path_factory):
    """A labelled sweep each second, from a straight into a junction of the built-in street."""
    lidar = sensor("semantic_lidar", {"channels": 32, "points_per_second": 20000}, rate_hz=1)
    rig = make_rig(lidar, duration=6, traffic_density=0, walkers=0)
    return record(tmp_path_factory.mktemp("turn") / "turn", rig)


def test_the_masks_agree_with_the_labelled_points(turn, tmp_path):
    report = export("bev", tmp_path, turn.folder)
    road, walkway = map(report["map_classes"].index, ("drivable_area", "walkway"))
    for index, message in enumerate(turn["semantic_lidar"]):
        masks, points = np.load(tmp_path / f"map/{index:06d}.npz")["masks"], cloud(message)
        x, y, z = moved(turn.ego_from("ego_vehicle/semantic_lidar"), xyz(points)).T
        ground = (np.maximum(abs(x), abs(y)) < 32) & (abs(z) < 0.01)
        cells = masks[:, ((32 - y[ground]) * 4).astype(int), ((x[ground] + 32) * 4).astype(int)]
        is_road = points["class_id"][ground] == ROAD
        assert is_road.sum() > 1000 and cells[road][is_road].mean() > 0.98
        assert is_road[cells[road]].mean() > 0.98
        assert cells[walkway][points["class_id"][ground] == SIDEWALK].mean() > 0.95
    assert index == 5 and len(list((tmp_path / "map_preview").iterdir())) == 6


def test_the_built_in_map_is_what_the_simulator_paints(turn):
    with open_dataset(turn.folder) as dataset:
        town, nearby = dataset[0].map(), dataset[5].map_around(20)
    x, y = np.random.default_rng(0).uniform(-190, 190, (2, 200_000))
    tags = np.array(roads.TAGS)[roads.materials(x, -y)]

    def within(shapes):
        return shapely.contains_xy(shapely.union_all(shapes), x, y)

    is_road = np.isin(tags, ("Roads", "RoadLines"))
    assert (within(town.layer("drivable_area")) == is_road).mean() > 0.999
    assert (within(town.layer("walkway")) == (tags == "Sidewalks")).mean() > 0.999
    # Nearly half of a crossing is paint, and a quarter or more of a centre line.
    assert 0.42 < (tags[within(town.layer("ped_crossing"))] == "RoadLines").mean() < 0.55
    for line in town.layer("road_divider"):
        along = shapely.get_coordinates(line.segmentize(0.1))
        assert (roads.materials(*along.T) == roads.TAGS.index("RoadLines")).mean() > 0.2
    ego = shapely.Point(0, 0)
    assert min(ego.distance(shapely.LineString(n.centre)) for n in nearby.lanes.values()) < 0.02


def test_each_scene_finds_its_own_town_and_no_other(towns):
    folder, bags = towns
    places = [(bag["location"], *bag["origin_m"]) for bag in bags]
    assert len(set(places)) == 6 and places[0] == places[6] == ("boston-seaport", 0, 0, 0)
    assert not np.any([bag["origin_m"] for bag in bags[:4]])
    logs, poses = (
        json.loads((folder / f"v1.0-trainval/{name}.json").read_text())
        for name in ("log", "ego_pose")
    )
    for log, pose in zip(logs, poses[::2], strict=True):
        content = json.loads((folder / f"maps/expansion/{log['location']}.json").read_text())
        nodes = {node["token"]: (node["x"], node["y"]) for node in content["node"]}
        polygons = {p["token"]: p["exterior_node_tokens"] for p in content["polygon"]}
        corners = [nodes[n] for c in content["ped_crossing"] for n in polygons[c["polygon_token"]]]
        from_ego = np.array(corners) - pose["translation"][:2]
        near = from_ego[abs(from_ego).max(axis=1) < 400]
        assert sorted(near.round(2).tolist()) == [[5, -2], [5, 10], [8, -2], [8, 10]]


@pytest.mark.slow
@pytest.mark.devkit
@pytest.mark.skipif(not DEVKIT.exists(), reason="nuscenes-devkit is absent; run `make test-devkit`")
def test_the_devkit_finds_the_lane_and_what_lies_ahead(towns):
    arguments = [DEVKIT, "-I", Path(__file__).with_name("devkit_map_program.py"), towns[0]]
    printed = subprocess.check_output(arguments, env=os.environ | {"MPLBACKEND": "agg"})
    scenes = json.loads(printed)
    assert len(scenes) == 7
    for found in scenes:
        assert found["lane_ends"] == [[-40.5, 0], [9.5, 0]]
        assert sorted(found["onward_ends"]) == [[17.5, -8], [29.5, 0]]
        assert found["stop_lines"] == ["TRAFFIC_LIGHT"] and found["is_intersection"] == [
            False,
            True,
        ]
        assert found["areas_m2"] == pytest.approx({"ped_crossing": 36, "walkway": 59}, rel=0.08)
        assert found["drawn"] == [True] * 4 and found["light"] == pytest.approx([9.5, -3])


def foreign_bag(folder, *texts, world="map"):
    strings = [("/a/carla/map", T0, messages().make("std_msgs/String", text)) for text in texts]
    poses = [drives.tf(T0 + ns, world, "base_link", drives.pose((40, -2, 0))) for ns in (0, 10**8)]
    sweeps = [drives.lidar(T0 + ns, POINTS) for ns in (0, 10**8, 10**10)]
    mount = drives.mount("base_link", "lidar", np.eye(4))
    return write_bag(folder, drives.in_time_order([*strings, mount, *poses, *sweeps]))


def test_anothers_bag_has_masks_where_it_has_poses_and_so_has_its_folder(tmp_path):
    bag = foreign_bag(tmp_path / "bag", fork(), fork())
    (summary,) = export("bev", tmp_path / "out", bag)["bags"]
    assert summary["samples"] == 3 and "no map masks" in " ".join(summary["warnings"])
    first, _ = (np.load(path)["masks"] for path in sorted((tmp_path / "out/map").iterdir()))
    assert first[1].sum() == 36 * 16 and first[1, 88:136, 150:162].all()
    run("unpack", bag, "-o", tmp_path / "folder")
    with open_dataset(tmp_path / "folder") as dataset:
        assert (dataset[0].map_around(33).masks(32, 4) == first).all()
        assert dataset[2].map() and dataset[2].map_around() is None


@pytest.mark.parametrize(
    ("texts", "world", "cause"),
    [
        ([fork()[:900]], "map", "Cannot read the OpenDRIVE"),
        ([fork(), fork(3)], "map", "2 different maps"),
        ([fork()], "odom", "poses are not"),
    ],
    ids=range(3),
)
def test_a_map_that_cannot_be_used_is_left_out_or_refused(tmp_path, texts, world, cause):
    bag = foreign_bag(tmp_path / "bag", *texts, world=world)
    report = export("bev", tmp_path / "out", bag)
    assert cause in " ".join(report["bags"][0]["warnings"])
    assert "map_classes" not in report and not (tmp_path / "out/map").exists()
    with open_dataset(bag) as dataset, pytest.raises(BadInputError, match=cause):
        dataset[0].map_around()


def test_with_no_map_there_is_no_expansion(tmp_path):
    bag = in_town(tmp_path / "bag", None)
    assert "location" not in export("nuscenes", tmp_path / "out", bag)["bags"][0]
    assert not (tmp_path / "out/maps/expansion").exists()
    with open_dataset(bag) as dataset:
        assert dataset[0].map() is None and dataset[0].map_around() is None
