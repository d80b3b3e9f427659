import numpy as np
import pytest

from support import drives
from support.drives import OPTICAL_FROM_BODY, pose
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    MS,
    T0,
    S,
    drive,
    messages,
    steady,
    write_bag,
)


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    built, k = messages(), [[500, 0, 320], [0, 510, 240], [0, 0, 1]]
    records = [
        ("/tf_static", T0 - S, built.tf(0, "base", "/lidar", (0, 0, 2))),
        ("/tf_static", T0 - S, built.tf(0, "base", "camera", (1, 0, 1))),
        ("/camera/camera_info", T0 - S, built.camera_info(T0, k, [0.1, 0, 0, 0, 0])),
        *drive({LIDAR: steady(10, 2), CAMERA: steady(20, 2, 4)}),
    ]
    for t in steady(100, 2, 1)[0]:
        records.append(("/imu", t, built.imu(t, (0, 0, 1))))
        records.append(("/tf", t, built.tf(t, "map", "odom", (0, 0, 0))))
        records.append(("/tf", t, built.tf(t, "odom", "base", ((t - T0) / S, 0, 0))))
        records.append(("/tf", t, built.tf(t, "base", "wheel", (0, 1, 0))))
    return write_bag(tmp_path_factory.mktemp("bag"), records)


@pytest.fixture(scope="module")
def two_cameras(tmp_path_factory):
    """Two cameras a metre apart, a LiDAR, and a second one that is not the reference."""
    k = [[30, 0, 15.5], [0, 30, 11.5], [0, 0, 1]]
    ahead = np.array([[10, -1, 0], [10, 0, 1], [10, 1, 0.0]])
    records = [drives.mount("base_link", "lidar", pose()), *drives.turning_poses(0.6)]
    records.append(drives.mount("base_link", "rear", pose((-2, 0, 0))))
    for name, y in (("left", 0.5), ("right", -0.5)):
        records.append(drives.mount("base_link", name, pose((0, y, 0)) @ OPTICAL_FROM_BODY.T))
    for at_ns in T0 + np.arange(1, 4) * 100 * MS:
        rear = drives.lidar(at_ns, ahead)[2]
        rear.header.frame_id = "rear"
        records += [drives.lidar(at_ns, ahead), ("/rear/points", at_ns, rear)]
        for name in ("left", "right"):
            records += drives.camera(at_ns + 20 * MS, np.zeros((24, 32, 3), "u1"), k, name=name)
    return write_bag(tmp_path_factory.mktemp("two"), drives.in_time_order(records))
