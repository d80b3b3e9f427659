"""Bags in ros-bridge's interface, ours and its own, against a standard recording of one scene."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from evaluation.test_detections import answer, with_answers

from carla_sync.api import Matching, open_dataset
from carla_sync.dataset.cameras.projection import ProjectionOptions
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, Cuboid, standing
from carla_sync.viewing.snapshots import Snapshots
from support.bridge_bags import write_bridge_bag
from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

POLE = {"attach_to": "world", "x": 6, "y": -9, "z": 3, "yaw": 90}
SENSORS = [
    *map(sensor, ("rgb", "depth", "semantic", "lidar", "semantic_lidar")),
    sensor("lidar", id="pole", **POLE),
    sensor("rgb", id="watch", **POLE),
]
RIG = make_rig(*SENSORS, duration=0.6, sync={"reference": "lidar"})
REFERENCE = "--reference", "/carla/hero/lidar"


def street():
    """A walker's origin is its middle. Car 11 is behind the wall."""
    walker = [Cuboid((0, 0, 0), (0.45, 0.35, 0.9), "Pedestrians", (0, 200, 0))]
    scooter = [Cuboid((0, 0, 0.7), (0.85, 0.4, 0.7), "Motorcycle", (0, 90, 200))]
    return scene(
        car(7, straight(3, x=14, y=3)),
        Body(walker, standing(CarlaPose(11, -3, 0.9)), 8),
        Body(scooter, standing(CarlaPose(13, -1, yaw=40)), 9),
        wall(24),
        car(11, standing(CarlaPose(30, 0))),
        ego=straight(5),
    )


def bridge_bag(path, distribution="humble", **keys):
    return write_bridge_bag(path, RIG, street(), distribution, {9: "vehicle.vespa.zx125"}, **keys)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return record(tmp_path_factory.mktemp("ours") / "run", RIG, street())


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return bridge_bag(tmp_path_factory.mktemp("theirs") / "run")


@pytest.fixture(scope="module")
def ours_as_bridge(tmp_path_factory):
    rig = make_rig(*SENSORS, duration=0.6, sync={"reference": "lidar"}, interface="ros_bridge")
    return record(tmp_path_factory.mktemp("bridge") / "run", rig, street())


def exported(source, folder, *options):
    run("export", source, "--format", folder.name.partition("_")[0], "-o", folder, *options)
    return folder


def files(folder, pattern):
    found = {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}
    assert found
    return found


def last_labels(folder):
    lines = max(folder.glob("training/label_2/*")).read_text().splitlines()
    return [line.split()[0] for line in lines], np.array([x.split()[1:] for x in lines], float)


@pytest.mark.parametrize(
    ("kind", "options", "patterns"),
    [
        ("kitti", (), ("training/label_2/*", "training/image_2/*")),
        ("kitti", ("--reference", "pole"), ("training/label_2/*", "training/image_2/*")),
        ("coco", (), ("semantic/*/*", "semantic/classes.json")),
        ("nuscenes", (), ("lidarseg/*/*",)),
    ],
)
def test_a_recording_exports_the_same_in_both_interfaces(
    ours, ours_as_bridge, tmp_path, kind, options, patterns
):
    standard = exported(ours.folder, tmp_path / f"{kind}_standard", *options)
    bridge = exported(ours_as_bridge.folder, tmp_path / f"{kind}_bridge", *options)
    for pattern in patterns:
        assert files(bridge, pattern) == files(standard, pattern)
    if kind == "kitti":
        assert "Pedestrian" in last_labels(bridge)[0]


@pytest.mark.parametrize(
    ("distribution", "without"),
    [("humble", []), ("foxy", ["/carla/hero/objects"]), ("noetic", ["/carla/objects"])],
)
def test_its_own_bag_gives_our_kitti_labels_and_whole_sweeps(ours, tmp_path, distribution, without):
    path = tmp_path / ("run.bag" if distribution == "noetic" else "run")
    found = exported(
        bridge_bag(path, distribution, without=without), tmp_path / "kitti", *REFERENCE
    )
    names, numbers = last_labels(found)
    true_names, truth = last_labels(exported(ours.folder, tmp_path / "kitti_true"))
    assert names == true_names == ["Car", "Pedestrian", "Misc"]
    assert numbers[:, 7:] == pytest.approx(truth[:, 7:], abs=0.01)
    # Its principal point is half a pixel from ours.
    assert numbers[:, 3:7] == pytest.approx(truth[:, 3:7] + 0.5, abs=0.05)
    assert numbers[:, :3] == pytest.approx(truth[:, :3], abs=0.01)
    left = np.fromfile(max(found.glob("training/velodyne/*")), "f4").reshape(-1, 4)[:, 1] > 0
    assert 0.4 < left.mean() < 0.6


def test_its_sensors_with_no_parent_see_the_ego(ours, theirs, tmp_path):
    names, numbers = last_labels(exported(theirs, tmp_path / "kitti", "--reference", "/carla/pole"))
    true_names, truth = last_labels(
        exported(ours.folder, tmp_path / "kitti_a", "--reference", "pole")
    )
    assert names == true_names and names.count("Car") == 2
    assert numbers[:, 7:] == pytest.approx(truth[:, 7:], abs=0.01)


def test_coco_gets_boxes_from_its_depth_and_class_ids_from_its_palette(ours, theirs, tmp_path):
    found = exported(theirs, tmp_path / "coco", *REFERENCE, "--camera", "hero/rgb")
    truth = exported(ours.folder, tmp_path / "coco_true", "--camera", "rgb")

    def last(folder):
        sides = [json.loads(path.read_text()) for path in folder.glob("annotations/*")]
        image, side = max(
            ((i, s) for s in sides for i in s["images"]), key=lambda x: x[0]["stamp_ns"]
        )
        own = [a for a in side["annotations"] if a["image_id"] == image["id"]]
        (semantic,) = folder.glob(f"semantic/*/{image['file_name']}")
        boxes = {a["object_id"]: (a["category_id"], a["bbox"]) for a in own}
        return boxes, cv2.imread(str(semantic), cv2.IMREAD_UNCHANGED)

    (boxes, ids), (true_boxes, true_ids) = last(found), last(truth)
    assert boxes == true_boxes and set(boxes) == {7, 8, 9}
    # CARLA 0.9.13 draws a motorcycle, which is class 17, as a car.
    assert np.array_equal(ids, np.where(true_ids == 17, 13, true_ids))
    assert files(found, "semantic/classes.json") == files(truth, "semantic/classes.json")


def test_nuscenes_gets_its_boxes_and_its_old_tags(theirs, tmp_path):
    found = exported(theirs, tmp_path / "nuscenes", "--reference", "/carla/hero/semantic_lidar")
    version = found / json.loads((found / "export.json").read_text())["version"]
    tables = {path.stem: json.loads(path.read_text()) for path in version.glob("*.json")}
    names = {row["token"]: row["name"] for row in tables["category"]}
    assert sorted(names[row["category_token"]] for row in tables["instance"]) == [
        "human.pedestrian.adult", "vehicle.car", "vehicle.car", "vehicle.motorcycle",
    ]  # fmt: skip
    labels = np.concatenate([np.fromfile(path, "u1") for path in found.glob("lidarseg/*/*")])
    assert {tables["category"][label]["name"] for label in labels.tolist()} >= {
        "flat.driveable_surface", "static.manmade", "vehicle.car", "vehicle.motorcycle",
    }  # fmt: skip


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_the_api_and_evaluate_read_it(ours, theirs, tmp_path, is_unpacked):
    source, reference = theirs, REFERENCE
    if is_unpacked:
        run("unpack", theirs, "-o", source := tmp_path / "folder", *reference)
        reference = ()
    matching = Matching(reference=REFERENCE[1]) if reference else None
    with open_dataset(source, matching=matching) as dataset:
        frame = dataset[len(dataset) - 1]
        assert list(frame.boxes().classes) == ["car", "person", "motorcycle", "car"]
        assert frame.boxes().world_from_box[0, :3, 3] == pytest.approx([15.8, -3, 0.751])
        assert set(frame.boxes_2d("hero/rgb").ids) == {7, 8, 9}
        controls = {"throttle": 0.5, "brake": 0, "steer": -0.25, "gear": 2, "speed": 5}
        assert frame.controls() == controls
        (tmp_path / "answers").mkdir()
        predicted = np.where(frame.class_ids() == 11, 13, frame.class_ids()).astype(np.uint8)
        cv2.imwrite(str(tmp_path / "answers" / f"{frame.name}.png"), predicted)
    run("evaluate", source, tmp_path / "answers", "-o", tmp_path / "e", *reference)
    iou = json.loads((tmp_path / "e/scores.json").read_text())["iou"]
    assert (iou["wall"], iou["person"]) == (1, 0) and 0 < iou["car"] < 1


def test_view_shows_its_boxes(theirs):
    with open_frames(theirs, Matching(reference=REFERENCE[1])) as frames:
        *_, last = Snapshots(frames, ProjectionOptions()).read()
    assert list(last.boxes.ids) == [7, 8, 9, 11]


def test_hidden_and_far_actors_get_no_box_and_a_flat_bicycle_gets_a_width(tmp_path):
    flat = Body(
        [Cuboid((0, 0, 0.6), (0.8, -0.03, 0.6), "Bicycle", (0, 0, 0))], straight(0, x=-9), 9
    )
    hidden, far = car(7, standing(CarlaPose(0, 0, -100))), car(8, standing(CarlaPose(250)))
    bag = write_bridge_bag(
        tmp_path / "run", make_rig(sensor("rgb"), duration=0.2), scene(hidden, far, flat)
    )
    with open_dataset(bag) as dataset:
        boxes = dataset[0].boxes()
    assert (boxes.ids, boxes.classes) == ([9], ["bicycle"])
    assert boxes.size_m[0] == pytest.approx([1.66, 0.7, 1.202])
    said = run("export", bag, "--format", "coco", "-o", tmp_path / "coco", code=2)
    assert "a depth camera with the same view" in " ".join(said.split())


@pytest.mark.parametrize("source", ["theirs", "ours_as_bridge"])
def test_a_detector_is_scored_against_the_objects(request, ours, tmp_path, source):
    """It finds the moving car and nothing else. The ego is no object, and car 11 has no point.
    ros-bridge's LiDAR sends a message on every tick, and the detector answers each."""
    folder = getattr(bag := request.getfixturevalue(source), "folder", bag)
    frame = "hero/lidar" if source == "theirs" else "ego_vehicle/lidar"
    start_ns = ours.stamps("odometry")[0] - 50_000_000
    answers = [
        answer(ns, frame, [("car", 0.9, (14 - 2 * (ns - start_ns) / 1e9, -3, -1.65))])
        for ns in ours.stamps("odometry" if source == "theirs" else "lidar")
    ]
    with_answers(SimpleNamespace(folder=folder), tmp_path / "run", answers)
    run("evaluate", tmp_path / "run", "--detections", "/detections", "-o", tmp_path / "e")
    ap = json.loads((tmp_path / "e/scores.json").read_text())["ap"]
    assert (ap["car"], ap["person"]) == pytest.approx((1, 0))
