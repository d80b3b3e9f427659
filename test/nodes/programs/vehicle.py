"""A vehicle's drivers: a best-effort LiDAR at 10 Hz that skips sweeps 20 and 21, a camera 12 ms
after it, an IMU, and latched mounts. Once a file named `fault` exists, the camera halves its rate
and the IMU stops."""

import time
from pathlib import Path

import numpy as np
import rclpy
from cv_bridge import CvBridge
from geometry_msgs.msg import TransformStamped
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from sensor_msgs.msg import CameraInfo, Image, Imu, PointCloud2
from sensor_msgs_py.point_cloud2 import create_cloud_xyz32
from std_msgs.msg import Header
from tf2_ros import StaticTransformBroadcaster


def header(stamp_ns, frame_id):
    return Header(stamp=Time(nanoseconds=stamp_ns).to_msg(), frame_id=frame_id)


rclpy.init()
node = rclpy.create_node("vehicle")
lidar = node.create_publisher(PointCloud2, "/points", qos_profile_sensor_data)
camera = node.create_publisher(Image, "/front/image_raw", 10)
info = node.create_publisher(CameraInfo, "/front/camera_info", 10)
imu = node.create_publisher(Imu, "/imu", qos_profile_sensor_data)
mounts = StaticTransformBroadcaster(node)
mounts.sendTransform(TransformStamped(header=header(0, "base"), child_frame_id="lidar"))
while lidar.get_subscription_count() < 2 or camera.get_subscription_count() < 2:
    time.sleep(0.05)
time.sleep(0.5)
start_ns = time.time_ns()
for sweep in range(3000):
    stamp_ns, faulty = start_ns + sweep * 100_000_000, Path("fault").exists()
    time.sleep(max(stamp_ns - time.time_ns(), 0) / 1e9)
    if sweep not in (20, 21):
        lidar.publish(create_cloud_xyz32(header(stamp_ns, "lidar"), np.full((50, 3), 1.0 + sweep)))
    if not (faulty and sweep % 2):
        stamped = header(stamp_ns + 12_000_000, "front")
        camera.publish(CvBridge().cv2_to_imgmsg(np.full((48, 64, 3), 9, np.uint8), "bgr8", stamped))
        info.publish(CameraInfo(header=stamped, width=64, height=48))
    if not faulty:
        imu.publish(Imu(header=header(stamp_ns, "imu")))
