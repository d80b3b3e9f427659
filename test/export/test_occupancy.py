"""Occupancy grids against the built-in simulator's own boxes."""

import json

import numpy as np
import pytest

from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin.street import build_street
from support.drives import export
from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

FREE, CAR, MAN_MADE = 17, 4, 15
BY_TAG = {"Car": 4, "Truck": 10, "Bus": 3, "Pedestrians": 7, "Vegetation": 16}
X, Y, Z = np.meshgrid(*[np.arange(-39.8, 40, 0.4)] * 2, np.arange(-0.8, 5.4, 0.4), indexing="ij")
SMALL = {"image_size_x": 32, "image_size_y": 18}


def grids_of(folder):
    samples = json.loads((folder / "v1.0-trainval/sample.json").read_text())
    assert len(list(folder.glob("gts/*/*"))) == len(samples)
    return [dict(np.load(folder / f"gts/scene-0001/{s['token']}/labels.npz")) for s in samples]


def true_cells(world, time_s, half_m):
    """By tag, the cells whose middles, this large each way, a block reaches into."""
    ego_from_block = world.world_from_blocks(time_s)
    ego = world.ego.motion(time_s)
    turn = np.exp(-1j * np.radians(ego.yaw))
    cells = {"ground": abs(Z) < 0.2}
    for block, pose, is_ego in zip(world.blocks, ego_from_block, world.is_ego_block, strict=True):
        # CARLA's y is to the right.
        centre = (complex(pose[0, 3] - ego.x, pose[1, 3] - ego.y) * turn).conjugate()
        ahead = (complex(pose[0, 0], pose[1, 0]) * turn).conjugate()
        (length, width, height), cos, sin = block.half_size_m, abs(ahead.real), abs(ahead.imag)
        if is_ego or abs(centre) > 70:
            continue
        offset = X[..., 0] + 1j * Y[..., 0] - centre
        local, cell_m = offset / ahead, half_m * (cos + sin)
        flat = (abs(local.real) <= length + cell_m) & (abs(local.imag) <= width + cell_m)
        flat &= abs(offset.real) <= length * cos + width * sin + half_m
        flat &= abs(offset.imag) <= length * sin + width * cos + half_m
        own = cells.setdefault(block.tag, np.zeros(X.shape, bool))
        own[flat] |= abs(Z[0, 0] - pose[2, 3]) <= height + half_m
    return cells


@pytest.mark.slow
def test_a_street_with_traffic_agrees_with_the_simulators_geometry(tmp_path):
    lidar = sensor("semantic_lidar", {"channels": 32, "points_per_second": 120000})
    scenario = {"duration": 5.6, "traffic_density": 1, "walkers": 30}
    rig = make_rig(lidar, sensor("rgb", SMALL), **scenario)
    recorded = record(tmp_path / "in", rig)
    export("nuscenes", tmp_path / "out", recorded.folder, "--occupancy")
    grids, world = grids_of(tmp_path / "out"), build_street(Scenario(**scenario)).world
    assert len(grids) == 12
    for index in (0, 6, 11):
        semantics, seen = grids[index]["semantics"], grids[index]["mask_lidar"].astype(bool)
        truth, middles = (true_cells(world, 0.5 * index + 0.1, half_m) for half_m in (0.2, 0))
        touched, filled = (np.any(list(cells.values()), axis=0) for cells in (truth, middles))
        ours = semantics != FREE
        assert ours.sum() > 5000 and (seen & ~ours).sum() > 20_000
        assert touched[ours].mean() > 0.99 and ours[filled & seen].mean() > 0.95
        # A ray can cross a cell that a wall only cuts the corner of, which makes it free.
        assert ours[touched & seen].mean() > 0.85
        for tag in BY_TAG:
            assert truth[tag][semantics == BY_TAG[tag]].mean() > 0.95, tag


@pytest.mark.parametrize(
    "lidar", [sensor("semantic_lidar"), sensor("lidar", point_labels=True, sweep="raw")]
)
def test_a_passing_car_leaves_no_trail_and_a_wall_hides_what_is_behind_it(tmp_path, lidar):
    rig = make_rig(lidar | {"rate_hz": 2}, sensor("rgb", SMALL, rate_hz=2), duration=2)
    bodies = car(5, straight(8, -8, -5.1)), wall(20.1)
    recorded = record(tmp_path / "in", rig, scene(*bodies, ego=straight(2)))
    export("nuscenes", tmp_path / "out", recorded.folder, "--occupancy")
    grid = grids_of(tmp_path / "out")[1]
    assert {(array.shape, str(array.dtype)) for array in grid.values()} == {
        ((200, 200, 16), "uint8")
    }
    semantics, lidar_sees, camera_sees = (
        grid["semantics"],
        *(grid[name].astype(bool) for name in ("mask_lidar", "mask_camera")),
    )
    # After 1 s the car is 2 m behind and 5.1 m to the left. Its rear is in only the later sweeps.
    on_car = semantics == CAR
    assert (X[on_car].min(), X[on_car].max()) == pytest.approx((-4, 0), abs=0.25)
    assert Y[on_car].min() == pytest.approx(4.2) and Y[on_car].max() < 6.3
    assert not lidar_sees[(abs(X + 2) < 1) & (abs(Y - 5.1) < 0.6) & (abs(Z - 0.6) < 0.3)].any()
    assert X[semantics == MAN_MADE] == pytest.approx(18.2) and not lidar_sees[X > 18.4].any()
    assert not (camera_sees & ~lidar_sees).any()
    # The camera is 1.5 m ahead, and sees 50 degrees each way.
    assert not camera_sees[abs(Y) > 1.2 * (X - 1.5) + 0.6].any()
    ahead = (abs(Y) < X - 1.5) & (X > 5) & (X < 17.5)
    assert camera_sees[ahead & (abs(Z) < 0.2) & (semantics != FREE)].mean() > 0.9
    assert camera_sees[(abs(Y) < 10) & (semantics == MAN_MADE)].mean() > 0.9


def test_it_is_refused_without_labelled_points_or_for_another_format(tmp_path):
    bag = record(tmp_path / "in", make_rig(sensor("lidar"), sensor("rgb"), duration=0.1), scene())
    arguments = "export", bag.folder, "-o", tmp_path / "out", "--occupancy", "--format"
    assert "point_labels" in run(*arguments, "nuscenes", code=2)
    assert "does not apply to --format kitti" in run(*arguments, "kitti", code=2)
    assert not (tmp_path / "out").exists()


def test_annotations_json_lists_each_scenes_grids_and_cameras_in_order(tmp_path):
    lidar = sensor("semantic_lidar", {"points_per_second": 400, "rotation_frequency": 2})
    sensors = lidar, sensor("rgb", SMALL, rate_hz=2)
    rigs = (make_rig(*sensors, duration=1.5 - seed, seed=seed) for seed in (0, 1))
    bags = [record(tmp_path / f"in{n}", rig, scene(ego=straight(2))) for n, rig in enumerate(rigs)]
    export("nuscenes", out := tmp_path / "out", *(bag.folder for bag in bags), "--occupancy")
    index = json.loads((out / "annotations.json").read_text())
    assert (index["train_split"], index["val_split"]) == (["scene-0001"], ["scene-0003"])
    assert list(map(len, index["scene_infos"].values())) == [3, 1]
    entries = [item for own in index["scene_infos"].values() for item in own.items()]
    samples = json.loads((out / "v1.0-trainval/sample.json").read_text())
    for (token, entry), sample in zip(entries, samples, strict=True):
        assert [token, entry["prev"], entry["next"]] == [
            sample[k] for k in ("token", "prev", "next")
        ]
        (camera,) = entry["camera_sensor"].values()
        assert (out / entry["gt_path"]).exists() and (out / "samples" / camera["img_path"]).exists()
        assert camera["extrinsic"]["translation"][0] == 1.5 and camera["intrinsic"][0][2] == 15.5
    assert [entry["ego_pose"]["translation"][0] for _, entry in entries] == pytest.approx(
        [1, 2, 3, 1]
    )
