import cv2
import numpy as np
import pytest
import yaml

from support import drives
from support.foreign_bags import write_bag
from support.recordings import moved


def worst_error_px(points_file, cloud, projection, size):
    """Also checks that exactly the points in view are there."""
    u, v, _, index = np.load(points_file).T
    scaled = moved(drives.padded(projection), cloud[:, :3].astype(float))
    pixels = scaled[:, :2] / scaled[:, 2:]
    from_edge = np.minimum(pixels + 0.5, np.subtract(size, 0.5) - pixels).min(axis=1)
    assert set(np.flatnonzero((from_edge > 0.1) & (scaled[:, 2] > 0.1))) <= set(index)
    assert len(index) > 2000 and (scaled[index.astype(int), 2] > 0).all()
    return np.hypot(*(np.column_stack([u, v]) - pixels[index.astype(int)]).T).max()


@pytest.mark.slow
def test_six_nuscenes_cameras_match_the_datasets_own_transforms(tmp_path):
    info, cloud, images = drives.nuscenes_frame()
    sweep_ns = round(info["timestamp"] * 1e6) * 1000
    world_from_ego, ego_from_lidar = map(
        np.array, (info["ego2global"], info["lidar_points"]["lidar2ego"])
    )
    records = [
        drives.lidar(sweep_ns, cloud),
        drives.mount("base_link", "lidar", ego_from_lidar, sweep_ns),
        drives.tf(sweep_ns, "map", "base_link", world_from_ego),
    ]
    for name, camera in info["images"].items():
        at_ns = round(camera["timestamp"] * 1e6) * 1000
        ego_from_camera = np.array(camera["cam2ego"])
        then = (
            world_from_ego @ ego_from_lidar @ np.linalg.inv(ego_from_camera @ camera["lidar2cam"])
        )
        records += [
            *drives.camera(at_ns, images[name], camera["cam2img"], name=name),
            drives.mount("base_link", name, ego_from_camera, sweep_ns),
            drives.tf(at_ns, "map", "base_link", then),
        ]
    bag = write_bag(tmp_path, drives.in_time_order(records))
    report = drives.overlay(bag, tmp_path / "out", "--save-points")
    assert report["verdict"] in ("aligned", "undetermined")
    for name, camera in info["images"].items():
        projection = camera["cam2img"] @ np.array(camera["lidar2cam"])[:3]
        file = tmp_path / f"out/points/{name}_image_raw/000000.npy"
        assert worst_error_px(file, cloud, projection, (1600, 900)) < 0.1


@pytest.mark.parametrize("name", ["object", "raw"])
def test_a_kitti_frame_in_a_hand_made_folder_matches_its_calibration_file(tmp_path, name):
    image, cloud, p, rectified_from_lidar = drives.kitti_frame(name)
    for place in ("image", "pointcloud", "calibration"):
        (tmp_path / "in" / place).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "in/image/0.png"), image)
    np.save(tmp_path / "in/pointcloud/0.npy", cloud)
    height, width = image.shape[:2]
    about = {"image_width": width, "image_height": height, "projection_matrix": p.ravel().tolist()}
    about["camera_matrix"] = p[:, :3].ravel().tolist()
    (tmp_path / "in/calibration/left.yaml").write_text(yaml.safe_dump(about))
    file = drives.extrinsics_file(tmp_path / "e.yaml", rectified_from_lidar)
    options = "--save-points", "--extrinsics", file, "--rectified"
    report = drives.overlay(tmp_path / "in", tmp_path / "out", *options)
    assert report["verdict"] == "aligned" and not report["motion_compensated"]
    file = tmp_path / "out/points/image/0.npy"
    assert worst_error_px(file, cloud, p @ rectified_from_lidar, (width, height)) < 0.1
