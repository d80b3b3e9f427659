import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.export.nuscenes.timing import key_frame_choices
from support import drives
from support.data import public_data
from support.drives import export, pose
from support.foreign_bags import MS, T0, republished, run, write_bag
from support.recordings import moved
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall


def tables_of(folder):
    return {p.stem: json.loads(p.read_text()) for p in (folder / "v1.0-trainval").iterdir()}


def placed(record):
    w, *xyz = record["rotation"]
    return pose(record["translation"], np.degrees(Rotation.from_quat([*xyz, w]).as_rotvec()))


@pytest.fixture(scope="module")
def exported(street, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nuscenes")
    export("nuscenes", folder, street.folder)
    return tables_of(folder)


def test_tables_have_the_fields_of_a_published_dataset(exported):
    published = list(public_data("frames/lyft_tables").iterdir())
    assert {path.stem for path in published} == exported.keys() - {"splits"}
    for path in published:
        fields = set.intersection(*map(set, json.loads(path.read_text())))
        assert fields <= exported[path.stem][0].keys(), path.stem


def test_key_frames_are_at_2_hz_and_every_message_has_its_own_pose(street, exported):
    times_ns = sorted(sample["timestamp"] * 1000 for sample in exported["sample"])
    assert set(np.diff(times_ns)) == {500 * MS}
    assert set(times_ns) <= set(street.stamps("lidar")) & set(street.stamps("rgb/image"))
    poses = {record["token"]: record for record in exported["ego_pose"]}
    topics = {"LIDAR_TOP": "lidar", "RADAR_FRONT": "radar", "CAM_FRONT": "rgb/image"}
    topics["CAM_FRONT_LEFT"] = "tilted/image"
    assert {sensor["channel"] for sensor in exported["sensor"]} == topics.keys()
    for channel, topic in topics.items():
        own = {r["prev"]: r for r in exported["sample_data"] if f"/{channel}/" in r["filename"]}
        chain = [own[""]]
        while chain[-1]["next"]:
            chain.append(own[chain[-1]["token"]])
        assert [record["timestamp"] * 1000 for record in chain] == street.stamps(topic)
        assert sum(record["is_key_frame"] for record in chain) == 10
        for link in chain:
            true = street.map_from("ego_vehicle", link["timestamp"] * 1000)
            assert placed(poses[link["ego_pose_token"]]) == pytest.approx(true, abs=1e-9)


def test_tracks_link_their_annotations(exported):
    annotations = {record["token"]: record for record in exported["sample_annotation"]}
    for instance in exported["instance"]:
        chain = [annotations[instance["first_annotation_token"]]]
        while chain[-1]["next"]:
            chain.append(annotations[chain[-1]["next"]])
        assert chain[-1]["token"] == instance["last_annotation_token"]
        assert len(chain) == instance["nbr_annotations"]
    assert sum(i["nbr_annotations"] for i in exported["instance"]) == len(annotations) > 50
    assert {"1", "4"} <= {record["visibility_token"] for record in annotations.values()}


def test_every_box_is_kept_so_that_tracks_have_no_holes(street, exported):
    times_us = {sample["token"]: sample["timestamp"] for sample in exported["sample"]}
    annotations = {record["token"]: record for record in exported["sample_annotation"]}
    recorded = sum(len(street.at("objects", us * 1000).detections) for us in times_us.values())
    assert len(annotations) == recorded
    assert any(record["num_lidar_pts"] == 0 for record in annotations.values())
    for one in annotations.values():
        assert one["prev"] or one["next"]
        if other := annotations.get(one["next"]):
            assert times_us[other["sample_token"]] - times_us[one["sample_token"]] == 500_000


def test_an_object_that_returns_is_a_new_track_and_a_glimpse_is_none(tmp_path):
    def away(t):  # boxes reach 200 m
        return straight(0, 300 if 0.8 < t < 1.3 else 20)(t)

    cars = scene(car(5, away), car(6, straight(400, 100, 9)))
    rig = make_rig(sensor("lidar"), sensor("rgb"), duration=2.2)
    (bag,) = export("nuscenes", tmp_path / "out", record(tmp_path / "in", rig, cars).folder)["bags"]
    assert [track["nbr_annotations"] for track in tables_of(tmp_path / "out")["instance"]] == [2, 2]
    assert bag["boxes"] == {"exported": 4, "left_out": {"no_points": 1}}


@pytest.mark.parametrize("seed", range(20))
def test_key_frames_have_the_nearest_images_of_their_half_second(seed):
    rng = np.random.default_rng(seed)
    times_ns = np.arange(200) * rng.choice([50, 100]) * MS + rng.integers(0, MS, 200)
    images_ns = np.arange(-1, 700) * 1e9 / rng.choice([12, 15, 30]) + rng.integers(0, 80 * MS)
    gaps_ns = abs(times_ns[:, None] - images_ns).min(axis=1)
    keys = [best for best, *_ in key_frame_choices(times_ns, gaps_ns).values()]
    assert gaps_ns[keys].max() <= gaps_ns.min() + 7 * MS
    assert abs(np.diff(times_ns[keys]) - 500 * MS).max() <= 102 * MS
    assert abs(len(keys) - np.ptp(times_ns) / (500 * MS)) <= 1


def test_ring_0_is_the_lowest_beam(tmp_path):
    rig = make_rig(
        sensor("lidar", {"upper_fov": 10, "lower_fov": -20}), sensor("rgb"), duration=0.1
    )
    export("nuscenes", tmp_path / "out", record(tmp_path / "in", rig, scene(wall(9))).folder)
    (file,) = tmp_path.glob("out/samples/LIDAR_TOP/*")
    x, y, z, _, ring = np.fromfile(file, "f4").reshape(-1, 5).T
    assert np.degrees(np.arctan2(z, np.hypot(x, y))) == pytest.approx(2 * ring - 20, abs=0.01)


def test_the_can_bus_agrees_with_the_recorded_odometry(street, tmp_path):
    export("nuscenes", tmp_path, street.folder, "--topic", "rgb")
    poses = json.loads((tmp_path / "can_bus/scene-0001_pose.json").read_text())
    assert list(poses[0]) == ["accel", "orientation", "pos", "rotation_rate", "utime", "vel"]
    by_time = {pose["utime"] * 1000: pose for pose in poses}
    times_ns = street.stamps("lidar")[2:-2]
    twists = [street.at("odometry", time_ns).twist.twist for time_ns in times_ns]
    speeds, rates = np.transpose([(twist.linear.x, twist.angular.z) for twist in twists])
    found = {key: np.array([by_time[ns][key] for ns in times_ns]) for key in poses[0]}
    assert found["vel"][:, 0] == pytest.approx(speeds, abs=0.05)
    assert np.median(abs(found["rotation_rate"][:, 2] - rates)) < 1e-3 < abs(rates).max()
    true = np.column_stack([np.gradient(speeds, 0.1), speeds * rates, np.full(len(rates), 9.807)])
    assert np.percentile(abs(found["accel"] - true), 85, axis=0).max() < 0.05
    last = {"translation": found["pos"][-1], "rotation": found["orientation"][-1]}
    assert placed(last) == pytest.approx(street.map_from("ego_vehicle", times_ns[-1]), abs=1e-9)


def test_each_key_sweep_has_point_labels_if_one_lidar_has(tmp_path):
    lidars = sensor("lidar", {"noise_stddev": 0.01}), sensor("semantic_lidar")
    rig = make_rig(*lidars, sensor("rgb"), sync={"reference": "lidar"}, duration=0.1)
    recorded = record(tmp_path / "in", rig, scene(wall(20), car(5, straight(0, 9))))
    export("nuscenes", tmp_path / "out", recorded.folder)
    tables = tables_of(tmp_path / "out")
    index = {category["name"]: category["index"] for category in tables["category"]}
    assert (len(index), index["vehicle.car"], index["static.manmade"]) == (32, 17, 28)
    files = {record["token"]: record["filename"] for record in tables["sample_data"]}
    assert len(tables["lidarseg"]) == 2
    for entry in tables["lidarseg"]:
        name = files[entry["token"]]
        xyz = np.fromfile(tmp_path / "out" / name, "f4").reshape(-1, 5).T
        x, z = xyz[1 if "LIDAR_TOP" in name else 0], xyz[2]  # LIDAR_TOP has y ahead
        labels = np.fromfile(tmp_path / "out" / entry["filename"], "u1")
        assert set(labels[(z > -2.3) & (x < 12)]) == {17} and set(
            labels[(z > -2.3) & (x > 19)]
        ) == {28}


def test_the_streets_own_labels_and_attributes_suit_the_stock_classes(tmp_path):
    lidar = sensor("lidar", {"channels": 32}, z=1.8, point_labels=True)
    recorded = record(tmp_path / "in", make_rig(lidar, sensor("rgb"), duration=0.6))
    export("nuscenes", tmp_path / "out", recorded.folder)
    tables = tables_of(tmp_path / "out")
    names = {row["token"]: row["name"] for row in (*tables["category"], *tables["attribute"])}
    kinds = {row["token"]: names[row["category_token"]] for row in tables["instance"]}
    found = {
        (kinds[row["instance_token"]], names[row["attribute_tokens"][0]])
        for row in tables["sample_annotation"]
    }
    assert found >= {
        ("vehicle.truck", "vehicle.parked"),
        ("vehicle.bicycle", "cycle.with_rider"),
        ("vehicle.bicycle", "cycle.without_rider"),
    }
    entry = tables["lidarseg"][0]
    (sweep,) = (row for row in tables["sample_data"] if row["token"] == entry["token"])
    x, y, z = np.fromfile(tmp_path / "out" / sweep["filename"], "f4").reshape(-1, 5).T[:3]
    labels = np.fromfile(tmp_path / "out" / entry["filename"], "u1")
    assert set(labels[(np.hypot(x, y) < 1.5) & (z > -1.2)]) == {31}
    assert abs(z[labels == 24] + 1.8).max() < 0.01 and {26, 28, 30} < set(labels)


def test_cameras_alone_make_a_dataset_whose_seen_boxes_count(tmp_path):
    rig = make_rig(sensor("rgb"), sensor("rgb", id="back", yaw=180), duration=1)
    cars = scene(car(5, straight(0, 12)), car(6, straight(0, 0, 30)), ego=straight(2))
    recorded = record(tmp_path / "in", rig, cars)
    export("nuscenes", tmp_path / "out", recorded.folder)
    tables = tables_of(tmp_path / "out")
    assert {s["channel"] for s in tables["sensor"]} == {"LIDAR_TOP", "CAM_FRONT", "CAM_BACK"}
    assert sum(record["is_key_frame"] for record in tables["sample_data"]) == 3 * 2
    points = {(round(r["translation"][0]), r["num_lidar_pts"]) for r in tables["sample_annotation"]}
    assert points == {(12, 1), (0, 0)}
    mounts = {r["token"]: placed(r) for r in tables["calibrated_sensor"]}
    front = next(r for r in tables["sample_data"] if "CAM_FRONT" in r["filename"])
    true = recorded.ego_from("ego_vehicle/rgb_optical")
    assert mounts[front["calibrated_sensor_token"]] == pytest.approx(true, abs=1e-9)


def real_bag(folder, poses):
    """A distorting camera sees a spot, and the LiDAR a point there."""
    k, d = np.array([[200.0, 0, 160], [0, 200, 120], [0, 0, 1]]), np.array([-0.3, 0.1, 0, 0, 0])
    base_from_camera = pose((1, 0, 1)) @ drives.OPTICAL_FROM_BODY.T
    records = [*poses, drives.mount("base_link", "lidar", pose((0, 0, 2)))]
    records.append(drives.mount("base_link", "camera", base_from_camera))
    spot = np.array([[5.0, 2, 10]])
    picture = np.zeros((240, 320, 3), np.uint8)
    centre = np.rint(cv2.projectPoints(spot, np.zeros(3), np.zeros(3), k, d)[0]).ravel()
    cv2.circle(picture, (int(centre[0]), int(centre[1])), 3, (255, 255, 255), -1)
    for ms in range(0, 1000, 100):
        then, now = drives.turning((ms + 30) / 1e3), drives.turning(ms / 1e3)
        point = moved(np.linalg.inv(now @ pose((0, 0, 2))) @ then @ base_from_camera, spot)
        records.append(drives.lidar(T0 + ms * MS, point, [("intensity", "f4")], intensity=77))
        records += drives.camera(T0 + (ms + 30) * MS, picture, k, d)
    return write_bag(folder, drives.in_time_order(records))


def test_a_real_bag_in_utm_with_distortion_projects_onto_its_spot(tmp_path):
    poses = drives.turning_poses(0.86, as_odometry=True, world=pose((5e5, 4e6, 0)))
    (bag,) = export("nuscenes", tmp_path / "out", real_bag(tmp_path, poses))["bags"]
    assert bag["topics"]["/lidar/points"]["left_out"] == {"no_pose": 1}
    assert bag["origin_m"] == [5e5, 4e6, 0]
    tables = tables_of(tmp_path / "out")
    assert not tables["sample_annotation"] and len(tables["sample"]) == 2
    find = {r["token"]: r for name in ("ego_pose", "calibrated_sensor") for r in tables[name]}
    keys = [record for record in tables["sample_data"] if record["is_key_frame"]]
    camera, lidar = (next(r for r in keys if r["fileformat"] == kind) for kind in ("jpg", "pcd"))
    world_from_camera, world_from_lidar = (
        placed(find[r["ego_pose_token"]]) @ placed(find[r["calibrated_sensor_token"]])
        for r in (camera, lidar)
    )
    point = np.fromfile(tmp_path / "out" / lidar["filename"], "f4")
    seen = moved(np.linalg.inv(world_from_camera) @ world_from_lidar, point[:3])
    pixel = (find[camera["calibrated_sensor_token"]]["camera_intrinsic"] @ seen)[:2] / seen[2]
    bright = np.argwhere(cv2.imread(str(tmp_path / "out" / camera["filename"]))[..., 0] > 127)
    assert bright.mean(axis=0)[::-1] == pytest.approx(pixel, abs=1)
    assert point[3:] == pytest.approx((77, 0))


@pytest.mark.slow
def test_a_bag_with_no_poses_gets_those_of_its_lidar(tmp_path):
    lidar = sensor("lidar", sweep="raw")
    recorded = record(
        tmp_path / "in", make_rig(lidar, sensor("rgb"), duration=2.4, traffic_density=0)
    )

    def without_poses(topic):
        return None if topic in ("/tf", "/carla/hero/odometry") else topic

    bag = republished(recorded.folder, tmp_path / "bare", rename=without_poses)
    export("nuscenes", tmp_path / "out", bag)
    poses = sorted(tables_of(tmp_path / "out")["ego_pose"], key=lambda pose: pose["timestamp"])
    ends = poses[0], poses[-1]
    found = np.linalg.solve(*map(placed, ends))
    true = np.linalg.solve(*(recorded.map_from("ego_vehicle", p["timestamp"] * 1000) for p in ends))
    assert true[0, 3] > 1.5 and found == pytest.approx(true, abs=0.05)
    for layout in ("kitti", "bev"):
        (summary,) = export(layout, tmp_path / layout, bag)["bags"]
        assert summary["samples"] == 24 and "de-skewed to its stamp" in " ".join(summary["notes"])


def test_without_poses_nuscenes_is_refused_and_kitti_says_so(tmp_path):
    bag = real_bag(tmp_path, [])
    assert "no poses" in run("export", bag, "--format", "nuscenes", "-o", tmp_path / "out", code=2)
    assert "Motion was not compensated" in run(
        "export", bag, "--format", "kitti", "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out/training/label_2").exists()
