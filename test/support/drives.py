"""Hand-made drives with exact truth, and the public frames as sources."""

import json

import cv2
import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from support.data import public_data
from support.foreign_bags import T0, S, messages, run

# From x forward, y left and z up to x right, y down and z forward.
OPTICAL_FROM_BODY = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])


def pose(xyz=(0, 0, 0), rotvec_deg=(0, 0, 0)):
    result = np.eye(4)
    result[:3, :3] = Rotation.from_rotvec(np.radians(rotvec_deg)).as_matrix()
    result[:3, 3] = xyz
    return result


def padded(matrix):
    result = np.eye(4)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


def turning(time_s, speed_m_s=20.0, rate_rad_s=0.4):
    """World from vehicle on a circle."""
    angle, radius_m = rate_rad_s * time_s, speed_m_s / rate_rad_s
    place = radius_m * np.sin(angle), radius_m * (1 - np.cos(angle)), 0
    return pose(place, (0, 0, np.degrees(angle)))


def _parts(matrix):
    built = messages()
    turn = built.make("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
    return built, turn


def tf(stamp_ns, parent, child, parent_from_child, topic="/tf"):
    built, turn = _parts(parent_from_child)
    message = built.tf(stamp_ns, parent, child, parent_from_child[:3, 3])
    message.transforms[0].transform.rotation = turn
    return topic, stamp_ns, message


def mount(parent, child, parent_from_child, stamp_ns=T0):
    return tf(stamp_ns, parent, child, parent_from_child, "/tf_static")


def odometry(stamp_ns, world_from_child, child="base_link"):
    built, turn = _parts(world_from_child)
    make, zero = built.make, built.make("geometry_msgs/Vector3", 0, 0, 0)
    place = make("geometry_msgs/Pose", make("geometry_msgs/Point", *world_from_child[:3, 3]), turn)
    twist = make("geometry_msgs/Twist", zero, zero)
    message = make(
        "nav_msgs/Odometry",
        *(built.header(stamp_ns, "odom"), child),
        make("geometry_msgs/PoseWithCovariance", place, np.zeros(36)),
        make("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
    )
    return "/odom", stamp_ns, message


def turning_poses(seconds, hz=50, as_odometry=False, world=None):
    stamps_ns = T0 + np.arange(round(seconds * hz) + 1) * S // hz
    poses = [(pose() if world is None else world) @ turning((ns - T0) / S) for ns in stamps_ns]
    if as_odometry:
        return [odometry(*pair) for pair in zip(stamps_ns, poses, strict=True)]
    return [tf(ns, "odom", "base_link", at) for ns, at in zip(stamps_ns, poses, strict=True)]


def camera(stamp_ns, pixels, k, d=(), model="plumb_bob", name="camera", leaf="image_raw"):
    built = messages()
    info = built.camera_info(stamp_ns, k, d)
    info.header.frame_id, info.distortion_model = name, model
    info.height, info.width = pixels.shape[:2]
    image = built.image(stamp_ns, pixels, "bgr8", frame=name)
    return [(f"/{name}/camera_info", stamp_ns, info), (f"/{name}/{leaf}", stamp_ns, image)]


def lidar(stamp_ns, points, layout=(), **columns):
    cloud = np.zeros(len(points), [(axis, "f4") for axis in "xyz"] + list(layout))
    for name, values in (dict(zip("xyz", points.T, strict=False)) | columns).items():
        cloud[name] = values
    return "/lidar/points", stamp_ns, messages().cloud(stamp_ns, cloud)


def in_time_order(records):
    return sorted(records, key=lambda record: record[1])


def overlay(source, folder, *options):
    run("overlay", source, "-o", folder, *options)
    return json.loads((folder / "alignment.json").read_text())


def export(layout, folder, *arguments):
    run("export", "--format", layout, "-o", folder, *arguments)
    report = json.loads((folder / "export.json").read_text())
    for topic in (topic for bag in report["bags"] for topic in bag["topics"].values()):
        assert topic["messages"] == topic["exported"] + sum(topic["left_out"].values())
    return report


def extrinsics_file(path, camera_from_lidar, **keys):
    path.write_text(yaml.safe_dump({"camera_from_lidar": camera_from_lidar.tolist(), **keys}))
    return path


def kitti_table(path):
    rows = (line.partition(":") for line in path.read_text().splitlines())
    return {key: np.array(text.split(), float) for key, _, text in rows if text and ":" not in text}


def kitti_frame(name):
    """The image, the N x 4 cloud, P2, and R0_rect times Tr_velo_to_cam."""
    if name == "object":
        top = public_data("frames/kitti_object")
        table = kitti_table(top / "calib/000000.txt")
        p, turn, move = table["P2"], table["R0_rect"], table["Tr_velo_to_cam"].reshape(3, 4)
        image, cloud = top / "image_2/000000.png", top / "velodyne/000000.bin"
    else:
        top = public_data("frames/kitti_raw/2011_09_26")
        table = kitti_table(top / "calib_cam_to_cam.txt") | kitti_table(
            top / "calib_velo_to_cam.txt"
        )
        p, turn = table["P_rect_02"], table["R_rect_00"]
        move = np.column_stack([table["R"].reshape(3, 3), table["T"]])
        image, cloud = (
            next(top.glob(f"*/{file}"))
            for file in ("image_02/data/0000000000.png", "velodyne_points/data/0000000000.bin")
        )
    points = np.fromfile(cloud, "f4").reshape(-1, 4)
    return (
        cv2.imread(str(image)),
        points,
        p.reshape(3, 4),
        padded(turn.reshape(3, 3)) @ padded(move),
    )


def nuscenes_frame():
    """Its record, the N x 5 cloud, and the images by camera."""
    top = public_data("frames/nuscenes_keyframe")
    (info,) = json.loads((top / "info.json").read_text())["data_list"]
    images = {name: cv2.imread(str(top / c["img_path"])) for name, c in info["images"].items()}
    return info, np.fromfile(next(top.glob("*.pcd.bin")), "f4").reshape(-1, 5), images
