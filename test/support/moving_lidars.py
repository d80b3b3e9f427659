"""Short drives down the street of pillars, with a LiDAR that may be mounted in any way."""

import json
from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from support import drives, streets
from support.drives import pose
from support.foreign_bags import inspected, messages
from support.recordings import moved
from support.streets import BASE_FROM_LIDAR, ns

TIMES_S = np.arange(6) / 10
POSE_TIMES_S = np.arange(-4, 18) / 20


def curve(time_s):
    return drives.turning(time_s, 8, 0.5)


def parked(time_s):
    return pose()


@cache
def world_points(path, time_s):
    """What a level LiDAR sees in one instant."""
    place = path(time_s)
    return streets.sweep(lambda _: place, time_s, noise_m=0.01)[2]


def sensing(drive, path=curve, base_from_lidar=BASE_FROM_LIDAR, has_camera=True):
    for time_s in TIMES_S:
        lidar_from_world = np.linalg.inv(path(time_s) @ base_from_lidar)
        drive.cloud(time_s, moved(lidar_from_world, world_points(path, time_s)))
        if has_camera:
            drive.image(time_s + 0.03)
            drive.info(time_s + 0.03)
    return drive


def publish(drive, path, topic="/odom", kind="Odometry", world="odom"):
    make = messages().make
    for time_s in POSE_TIMES_S:
        message = drives.odometry(ns(time_s), path(time_s))[2]
        message.header.frame_id = world
        if kind == "PoseStamped":
            message = make("geometry_msgs/PoseStamped", message.header, message.pose.pose)
        elif kind == "PoseWithCovarianceStamped":
            message = make(f"geometry_msgs/{kind}", message.header, message.pose)
        elif kind == "TransformStamped":
            message = drives.tf(ns(time_s), world, "base_link", path(time_s))[2].transforms[0]
        drive.records.append((topic, ns(time_s), message))
    return drive


def findings(bag, *options):
    return {one["code"]: one["severity"] for one in inspected(bag, *options)["findings"]}


def nuscenes_cloud(bag, folder, *options):
    """Exports the bag, and gives its first ego pose and its first cloud in the ego's frame."""
    drives.export("nuscenes", folder, bag, *options)

    def table(name):
        return json.loads((folder / f"v1.0-trainval/{name}.json").read_text())

    def placement(name, token):
        row = next(row for row in table(name) if row["token"] == token)
        turn = Rotation.from_quat(np.roll(row["rotation"], -1))
        return pose(row["translation"], np.degrees(turn.as_rotvec()))

    data = next(row for row in table("sample_data") if "LIDAR_TOP" in row["filename"])
    xyz = np.fromfile(folder / data["filename"], "f4").reshape(-1, 5)[:, :3]
    mount = placement("calibrated_sensor", data["calibrated_sensor_token"])
    return placement("ego_pose", data["ego_pose_token"]), moved(mount, xyz)
