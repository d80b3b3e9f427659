"""Sensors that are fixed in the world, from the rig to every reader. A pole at ROS's (12, 9)
watches the ego drive along the x axis, towards a parked car."""

import json

import numpy as np
import pytest

from carla_sync import api
from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.loading import load_rig
from carla_sync.simulation.builtin.world import standing
from support.foreign_bags import inspected, run
from support.recordings import inside_box, stamp
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight

POLE = {"attach_to": "world", "x": 12, "y": -9, "z": 3, "yaw": 90}
RIG = make_rig(
    sensor("lidar", id="pole", **POLE),
    sensor("rgb", id="watch", **POLE),
    sensor("radar", id="gantry", **POLE | {"z": 1, "yaw": 125}),
    sensor("lidar", frame_id="velodyne"),
    sensor("rgb", frame_id="camera"),
    sensor("depth", frame_id="camera"),
    sync={"reference": "pole"},
    duration=0.6,
)


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    world = scene(car(7, standing(CarlaPose(17, 0))), ego=straight(5, x=4))
    return record(tmp_path_factory.mktemp("fixed") / "run", RIG, world)


@pytest.mark.slow
def test_tf_and_the_sidecar_place_it_in_the_map(bag):
    assert bag.ego_from("pole", "map")[:3] == pytest.approx(
        np.array([[0, 1, 0, 12], [-1, 0, 0, 9], [0, 0, 1, 3]])
    )
    assert bag.ego_from("watch_optical", "map")[:3, 2] == pytest.approx([0, -1, 0])
    described = bag.sidecar["sensors"]["watch"]
    assert (described["attach_to"], described["topic"]) == ("world", "/carla/watch/image")
    assert load_rig(bag.folder / "metadata.json") == RIG
    bag.assert_accounted_for()
    assert not [f for f in inspected(bag.folder)["findings"] if f["severity"] != "info"]


def test_a_frame_that_the_rig_names_is_in_the_headers_and_once_on_tf(bag):
    children = [link.child_frame_id for link in bag["/tf_static"][0].transforms]
    assert (children.count("camera"), bag["lidar"][0].header.frame_id) == (1, "velodyne")
    assert np.median(abs(bag.depth_errors(bag["lidar"][0], "depth"))) < 0.3


def test_the_ego_is_one_of_the_objects_that_it_sees(bag):
    sweep = bag["/carla/pole"][-1]
    boxes = {box.id: box for box in bag.at("/carla/objects", stamp(sweep)).detections}
    assert [box.id for box in bag.at("objects", stamp(sweep)).detections] == ["7"]
    points = bag.cloud_in_map(sweep)
    held = [inside_box(boxes[name], points[points[:, 2] > 0.05], 0.3) for name in "17"]
    assert held[0].sum() > 20 and (held[0] | held[1]).all()
    assert {box.id for box in bag["/carla/watch/boxes"][-1].detections} == {"1", "7"}
    assert bag["/carla/gantry"][-1].width


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_kitti_labels_are_as_the_pole_sees_them(bag, tmp_path, is_unpacked):
    source = bag.folder
    if is_unpacked:
        run("unpack", bag.folder, "-o", source := tmp_path / "folder")
    said = run("export", source, "--format", "kitti", "-o", tmp_path / "k")
    assert "image_2 is watch" in said and "rgb is left out" in said
    labels = np.loadtxt(tmp_path / "k/training/label_2/000005.txt", usecols=(11, 12, 13))
    # The camera looks along -y, so its right is -x. By then the ego is at x = 7.
    assert labels == pytest.approx(np.array([[5, 3, 9], [-5, 3, 9]]), abs=0.01)
    plane = np.loadtxt(tmp_path / "k/training/planes/000005.txt", skiprows=3)
    assert plane == pytest.approx([0, -1, 0, 3], abs=0.01)


def test_the_vehicles_export_has_neither_the_fixed_sensors_nor_the_ego(bag, tmp_path):
    for reference, channels, instances, end_m in (
        ("lidar", {"/carla/ego_vehicle/lidar", "/carla/ego_vehicle/rgb/image"}, 1, [7, 0, 0]),
        ("pole", {"/carla/pole", "/carla/watch/image", "/carla/gantry"}, 2, [12, 9, 0]),
    ):
        out = tmp_path / reference
        run("export", bag.folder, "--format", "nuscenes", "--reference", reference, "-o", out)
        summary = json.loads((out / "export.json").read_text())
        assert set(summary["bags"][0]["channels"].values()) == channels
        assert summary["records"]["instance"] == instances
        poses = json.loads((out / summary["version"] / "ego_pose.json").read_text())
        assert max(poses, key=lambda p: p["timestamp"])["translation"] == pytest.approx(end_m)


@pytest.mark.parametrize("reference", ["pole", "lidar"])
def test_either_lidar_projects_into_the_camera_on_the_other_platform(bag, tmp_path, reference):
    camera = {"pole": "rgb", "lidar": "watch"}[reference]
    with api.open_dataset(bag.folder, matching=api.Matching(reference=reference)) as dataset:
        frame = dataset[3]
        stamp_ns, lidar = frame.stamps_ns[camera], {"lidar": "velodyne"}.get(reference, reference)
        optical = {"rgb": "camera", "watch": "watch_optical"}[camera]
        truth = np.linalg.inv(bag.map_from(optical, stamp_ns)) @ bag.map_from(lidar, stamp_ns)
        assert frame.view(camera).camera_from_lidar == pytest.approx(truth, abs=1e-6)
    run("overlay", bag.folder, "--reference", reference, "--no-check", "-o", tmp_path / "o")
    assert list((tmp_path / "o").rglob("*.*g"))


def test_future_paths_are_refused_from_a_fixed_reference(bag):
    with (
        api.open_dataset(bag.folder) as dataset,
        pytest.raises(BadInputError, match="pole, is fix"),
    ):
        dataset[0].future()


@pytest.mark.parametrize("kind", ["semantic_lidar", "rgb"])
def test_a_sensor_on_the_vehicle_is_the_default_reference(tmp_path, kind):
    rig = make_rig(sensor("lidar", id="pole", **POLE), sensor(kind), duration=0.4)
    assert rig.sync.reference == kind
    folder = record(tmp_path / "run", rig, scene(ego=straight(5))).folder
    run("unpack", folder, "-o", tmp_path / "frames")
    for source in (folder, tmp_path / "frames"):
        with api.open_dataset(source) as dataset:
            assert dataset.reference == kind
            assert dataset[0].future(1, 0.1).ego[0] == pytest.approx([0.5, 0, 0], abs=1e-3)
            assert dataset[0].pose("pole")[:3, 3] == pytest.approx([12, 9, 3])
    (folder / "metadata.json").unlink()
    with api.open_dataset(folder) as dataset:
        assert kind in dataset.reference


def test_an_export_that_needs_the_other_platform_names_the_reference(tmp_path):
    sensors = sensor("lidar", id="pole", **POLE), sensor("semantic_lidar"), sensor("rgb")
    rig = make_rig(*sensors, sync={"reference": "pole"}, duration=0.2)
    folder = record(tmp_path / "run", rig, scene(ego=straight(5))).folder
    export = "export", folder, "--format", "nuscenes", "--occupancy", "-o", tmp_path / "out"
    for options in ((), ("--camera", "rgb")):
        said = run(*export, *options, code=2)
        assert "reference, pole," in said and "See --reference" in said
    run(*export, "--reference", "semantic_lidar")


def test_a_vehicle_with_only_a_camera_exports_without_the_fixed_lidar(tmp_path):
    rig = make_rig(sensor("lidar", id="pole", **POLE), sensor("rgb", rate_hz=10), duration=0.6)
    folder, out = record(tmp_path / "run", rig, scene(ego=straight(5))).folder, tmp_path / "out"
    assert "pole is left out" in run("export", folder, "--format", "nuscenes", "-o", out)
    summary = json.loads((out / "export.json").read_text())
    assert set(summary["bags"][0]["channels"].values()) == {"/carla/ego_vehicle/rgb/image"}
    poses = json.loads((out / summary["version"] / "ego_pose.json").read_text())
    assert max(poses, key=lambda p: p["timestamp"])["translation"] == pytest.approx([3, 0, 0])
