import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support import drives
from support.data import public_data
from support.drives import export, pose
from support.foreign_bags import MS, T0, run, write_bag
from support.recordings import moved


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
    assert sorted(s["timestamp"] * 1000 for s in exported["sample"]) == street.stamps("lidar")[::5]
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
        for record in chain:
            true = street.map_from("ego_vehicle", record["timestamp"] * 1000)
            assert placed(poses[record["ego_pose_token"]]) == pytest.approx(true, abs=1e-9)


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


def test_without_poses_nuscenes_is_refused_and_kitti_says_so(tmp_path):
    bag = real_bag(tmp_path, [])
    assert "no poses" in run("export", bag, "--format", "nuscenes", "-o", tmp_path / "out", code=2)
    assert "Motion was not compensated" in run(
        "export", bag, "--format", "kitti", "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out/training/label_2").exists()
