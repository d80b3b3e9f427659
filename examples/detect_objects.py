"""Finds vehicles and people in a LiDAR's sweeps, as clusters of about the right size."""

from contextlib import suppress

import numpy as np
import rclpy
from rclpy.node import Node
from scipy import ndimage
from sensor_msgs.msg import PointCloud2
from sensor_msgs_py import point_cloud2
from vision_msgs.msg import Detection3D, Detection3DArray, ObjectHypothesisWithPose

LIDAR_HEIGHT_M, RANGE_M, CELL_M = 2.5, 50.0, 0.25
# The usual length, width and height of each class.
SIZES_M = {
    "person": (0.5, 0.5, 1.75),
    "car": (4.4, 1.8, 1.45),
    "truck": (5.9, 2.2, 2.75),
    "bus": (9.0, 2.4, 2.95),
}


def clusters(points):
    """Groups the points above the road by the cells that they fill, as seen from above."""
    points = points[(abs(points[:, :2]) < RANGE_M).all(axis=1) & (points[:, 2] > 0.35)]
    cells = tuple(((points[:, :2] + RANGE_M) / CELL_M).astype(int).T)
    is_filled = np.zeros((round(2 * RANGE_M / CELL_M) + 1,) * 2, bool)
    is_filled[cells] = True
    numbers = ndimage.label(ndimage.binary_dilation(is_filled), np.ones((3, 3)))[0][cells]
    return [points[numbers == n] for n in np.flatnonzero(np.bincount(numbers) >= 5)]


def detection_of(cluster):
    """Fits a box to a cluster, parallel to our own car. The score is how well its size fits."""
    low, high = cluster.min(axis=0), cluster.max(axis=0)
    seen_m = np.append((high - low)[:2], high[2])
    # The far end may be hidden, so being too short counts for less than being too long.
    misfits = {
        name: np.maximum(seen_m / size - 1, (1 - seen_m / size) * (0.2, 0.5, 3)).sum()
        for name, size in SIZES_M.items()
    }
    name = min(misfits, key=misfits.get)
    half_m = np.array(SIZES_M[name]) / 2
    # The LiDAR sees the near sides, and the object lies behind them.
    x, y, _ = np.where(low > 0, low + half_m, np.where(high < 0, high - half_m, (low + high) / 2))

    detection = Detection3D(results=[ObjectHypothesisWithPose()])
    hypothesis, box = detection.results[0].hypothesis, detection.bbox
    hypothesis.class_id, hypothesis.score = name, float(np.exp(-misfits[name]))
    box.center.position.x, box.center.position.y = float(x), float(y)
    box.center.position.z = float(half_m[2] - LIDAR_HEIGHT_M)
    box.size.x, box.size.y, box.size.z = SIZES_M[name]
    return detection


class DetectObjects(Node):
    def __init__(self):
        super().__init__("detect_objects")
        self.answers = self.create_publisher(Detection3DArray, "detections", 10)
        self.create_subscription(PointCloud2, "carla/ego_vehicle/lidar_top", self.detect, 10)

    def detect(self, cloud):
        """Answers every sweep, even with no boxes. The sweep's header gives the time and frame."""
        points = point_cloud2.read_points(cloud, ["x", "y", "z"])
        points = np.column_stack([points["x"], points["y"], points["z"] + LIDAR_HEIGHT_M])
        found = map(detection_of, clusters(points))
        likely = [one for one in found if one.results[0].hypothesis.score > 0.2]
        self.answers.publish(Detection3DArray(header=cloud.header, detections=likely))


if __name__ == "__main__":
    rclpy.init()
    with suppress(KeyboardInterrupt, rclpy.executors.ExternalShutdownException):
        rclpy.spin(DetectObjects())
