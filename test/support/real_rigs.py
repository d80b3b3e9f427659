"""Public rigs as sources, each with its makers' calibration."""

import re

import cv2
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from carla_sync.dataset.formats.extrinsics import read_extrinsics
from support import drives
from support.data import public_data
from support.drives import padded, pose
from support.foreign_bags import messages, write_bag

FOLDERS = ("acfr_garage", "ddad_camera_01", "ddad_camera_05", "sustech_front")
_EARTH_M = 6_378_137


def single_frames():
    """By name: the image, x y z and intensity, K, and camera from LiDAR."""
    for name in ("object", "raw"):
        image, points, p, rectified_from_lidar = drives.kitti_frame(name)
        baseline = pose(np.linalg.solve(p[:, :3], p[:, 3]))
        yield f"kitti_{name}", (image, points, p[:, :3], baseline @ rectified_from_lidar)
    info, points, images = drives.nuscenes_frame()
    for name, camera in info["images"].items():
        calibration = np.array(camera["cam2img"]), np.array(camera["lidar2cam"])
        yield name, (images[name], points[:, :4], *calibration)


def write_folder(folder, image, points, k):
    for part in ("image", "pointcloud", "calibration"):
        (folder / part).mkdir(parents=True)
    cv2.imwrite(str(folder / "image/0.png"), image)
    layout = [(name, "f4") for name in ("x", "y", "z", "intensity")]
    np.save(folder / "pointcloud/0.npy", np.ascontiguousarray(points).view(layout)[:, 0])
    height, width = image.shape[:2]
    lens = {"image_width": width, "image_height": height, "camera_matrix": k.ravel().tolist()}
    (folder / "calibration/camera.yaml").write_text(yaml.safe_dump(lens))
    return folder


def published(name):
    """One of FOLDERS, and its camera from LiDAR."""
    folder = public_data(f"rigs/{name}")
    return folder, read_extrinsics(folder / "published.yaml").camera_from_lidar


def all_rigs(scratch):
    """By name: a folder, and its camera from LiDAR."""
    rigs = {name: published(name) for name in FOLDERS}
    for name, (*frame, truth) in single_frames():
        rigs[name] = write_folder(scratch / name, *frame), truth
    return rigs


def knocked(truth, rng, turn_deg, shift_m):
    """By exactly this much, in random directions."""
    turn, shift = (way / np.linalg.norm(way) for way in rng.normal(size=(2, 3)))
    start = pose(rotvec_deg=turn_deg * turn) @ truth
    start[:3, 3] = truth[:3, 3] + shift_m * shift
    return start


class KittiDrive:
    """Raw drive 0005, where the data folder has all of it."""

    def __init__(self):
        day = public_data("frames/kitti_raw/2011_09_26")
        self._top = day / "2011_09_26_drive_0005_sync"
        if not (self._top / "image_03/data/0000000153.png").exists():
            pytest.skip("frames/kitti_raw has only part of drive 0005")

        def transform(name):
            table = drives.kitti_table(day / f"calib_{name}.txt")
            return padded(np.column_stack([table["R"].reshape(3, 3), table["T"]]))

        table = drives.kitti_table(day / "calib_cam_to_cam.txt")
        rectified_from_lidar = padded(table["R_rect_00"].reshape(3, 3)) @ transform("velo_to_cam")
        self.imu_from_lidar = np.linalg.inv(transform("imu_to_velo"))
        self._k, self.camera_from_lidar = {}, {}
        for name in ("image_00", "image_01", "image_02", "image_03"):
            p = table[f"P_rect_{name[-2:]}"].reshape(3, 4)
            baseline = pose(np.linalg.solve(p[:, :3], p[:, 3]))
            self._k[name], self.camera_from_lidar[name] = p[:, :3], baseline @ rectified_from_lidar

    def write(self, folder, mounts, late_ms, has_poses=True, has_tf=True):
        """`mounts` go on tf, and like `late_ms` go by camera."""
        built, first_ns = messages(), self._stamps_ns("oxts")[0]
        records = [
            drives.mount("base_link", "imu", pose(), first_ns),
            drives.mount("imu", "lidar", self.imu_from_lidar, first_ns),
            *(drives.mount("lidar", n, np.linalg.inv(m), first_ns) for n, m in mounts.items()),
        ] * has_tf
        records += self._navigation(has_poses)
        for stamp_ns, file in self._files("velodyne_points"):
            points = np.fromfile(file, [(name, "f4") for name in ("x", "y", "z", "intensity")])
            records.append(("/lidar/points", stamp_ns, built.cloud(stamp_ns, points)))
        for name in mounts:
            for true_ns, file in self._files(name):
                stamp_ns = true_ns + late_ms[name] * 10**6
                image = built.compressed(stamp_ns, "png", file.read_bytes())
                info = built.camera_info(stamp_ns, self._k[name], ())
                info.width, info.height = 1242, 375
                image.header.frame_id = info.header.frame_id = name
                records.append((f"/{name}/camera_info", stamp_ns, info))
                records.append((f"/{name}/image/compressed", stamp_ns, image))
        return write_bag(folder, drives.in_time_order(records))

    def after_sweep_ms(self, camera):
        return np.median(np.subtract(*map(self._stamps_ns, (camera, "velodyne_points")))) / 1e6

    def _stamps_ns(self, sensor):
        lines = re.findall(r".+", (self._top / sensor / "timestamps.txt").read_text())
        return np.array(lines, "datetime64[ns]").astype(np.int64).tolist()

    def _files(self, sensor):
        files = sorted((self._top / sensor / "data").iterdir())
        return zip(self._stamps_ns(sensor), files, strict=True)

    def _navigation(self, has_poses):
        built, origin = messages(), None
        for stamp_ns, file in self._files("oxts"):
            row = np.loadtxt(file)
            imu = built.imu(stamp_ns, row[11:14])
            imu.angular_velocity = built.make("geometry_msgs/Vector3", *row[17:20])
            yield "/imu/data", stamp_ns, imu
            origin = row if origin is None else origin
            north_m, east_m = _EARTH_M * np.radians(row[:2] - origin[:2])
            place = east_m * np.cos(np.radians(origin[0])), north_m, row[2] - origin[2]
            turn_deg = np.degrees(Rotation.from_euler("xyz", row[3:6]).as_rotvec())
            if has_poses:
                yield drives.odometry(stamp_ns, pose(place, turn_deg))
