"""Values at the edge of what a cloud or an image can hold."""

from itertools import combinations

import cv2
import numpy as np
import pytest

from carla_sync.dataset.images import as_bgr
from support import drives
from support.foreign_bags import LIDAR, MS, T0, messages, ring, run, write_bag


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("kind", "huge"), [("f4", 3e38), ("f8", 1e300)])
def test_absurd_values_are_dropped_quietly_and_spoil_no_others(tmp_path, kind, huge):
    layout = [(name, kind) for name in ("x", "y", "z", "intensity")] + [("laser_id", "u1")]
    points = ring(300, extra=[("laser_id", "u1")]).astype(layout)
    points["intensity"], points["laser_id"] = 51, 7
    points["x"][:2], points["y"][1:3], points["intensity"][3] = huge, -huge, huge
    stamp_ns, k = T0 + 100 * MS, [[50, 0, 40], [0, 50, 30], [0, 0, 1]]
    records = [
        drives.mount("base_link", "lidar", drives.pose(rotvec_deg=(0, 0, 45))),
        drives.mount("base_link", "camera", np.linalg.inv(drives.OPTICAL_FROM_BODY)),
        *drives.turning_poses(0.3),
        (LIDAR, stamp_ns, messages().cloud(stamp_ns, points)),
        *drives.camera(stamp_ns, np.zeros((60, 80, 3), np.uint8), k),
    ]
    bag = write_bag(tmp_path, drives.in_time_order(records))
    run("inspect", bag, "--html", tmp_path / "report.html")
    assert "3 points with no return" in run("overlay", bag, "-o", tmp_path / "overlay")
    for layout in ("kitti", "bev", "nuscenes"):
        drives.export(layout, tmp_path / layout, bag)
    (file,) = tmp_path.glob("nuscenes/samples/LIDAR_TOP/*")
    written = np.fromfile(file, "<f4").reshape(-1, 5)
    assert written[1:, 3:] == pytest.approx(np.tile((51, 7), (296, 1)))


def test_the_classes_of_a_label_picture_can_be_told_apart():
    """In CIELAB, a difference of about 2 is the least that shows."""
    ids = np.array([[*range(30), 255]], np.uint8)
    (looks,) = cv2.cvtColor(as_bgr(ids, is_labels=True) / np.float32(255), cv2.COLOR_BGR2Lab)
    assert min(np.linalg.norm(a - b) for a, b in combinations(looks[:30], 2)) > 20
    assert np.linalg.norm(looks[:30] - looks[30], axis=1).min() > 2
