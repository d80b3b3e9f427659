"""Follows the line on the lane's right with a camera. It stops for what a LiDAR sees ahead, and
for the traffic light that governs it."""

import math
from contextlib import suppress

import numpy as np
import rclpy
from ackermann_msgs.msg import AckermannDrive
from cv_bridge import CvBridge
from message_filters import Subscriber, TimeSynchronizer
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from sensor_msgs_py import point_cloud2
from tf2_ros import Buffer, TransformListener
from vision_msgs.msg import Detection3DArray

EGO = "carla/ego_vehicle"
ROAD_LINE = 1
WHEELBASE_M, HALF_LANE_M, LOOK_AHEAD_M = 2.8, 1.75, 5.0
CRUISE_M_S, STOP_AT_M, HEADWAY_S = 8.0, 7.0, 0.8


class FollowLane(Node):
    def __init__(self):
        super().__init__("follow_lane")
        self.curvature = 0.0
        self.transforms = Buffer()
        self.listener = TransformListener(self.transforms, self)
        self.commands = self.create_publisher(AckermannDrive, f"{EGO}/ackermann_cmd", 10)
        inputs = [
            Subscriber(self, Image, f"{EGO}/lines/image"),
            Subscriber(self, CameraInfo, f"{EGO}/lines/camera_info"),
            Subscriber(self, PointCloud2, f"{EGO}/lidar"),
            Subscriber(self, Detection3DArray, "carla/traffic_lights"),
        ]
        self.frames = TimeSynchronizer(inputs, 10)
        self.frames.registerCallback(lambda *frame: self.executor.create_task(self.drive, *frame))

    async def drive(self, image, info, cloud, lights):
        """Publishes one drive command for each frame, which is what `wait_for` waits for."""
        rows, columns = np.nonzero(CvBridge().imgmsg_to_cv2(image) == ROAD_LINE)
        pixels = np.column_stack([columns, rows, np.ones_like(rows)])
        rotation, camera = await self.mount(image.header)
        rays = pixels @ np.linalg.inv(info.k.reshape(3, 3)).T @ rotation.T
        self.steer(camera - rays * camera[2] / rays[:, 2:])  # where each ray meets the road

        points = point_cloud2.read_points(cloud, ["x", "y", "z"])
        rotation, lidar = await self.mount(cloud.header)
        gap_m = self.gap_m(np.column_stack([points[axis] for axis in "xyz"]) @ rotation.T + lidar)
        gap_m = min(gap_m, self.red_light_m(lights))
        speed = float(np.clip((gap_m - STOP_AT_M) / HEADWAY_S, 0, CRUISE_M_S))
        angle = math.atan(WHEELBASE_M * self.curvature)
        self.commands.publish(AckermannDrive(speed=speed, steering_angle=angle))

    async def mount(self, header):
        """Returns a sensor's rotation matrix, and its position relative to the rear axle."""
        link = await self.transforms.lookup_transform_async(
            "ego_vehicle", header.frame_id, rclpy.time.Time.from_msg(header.stamp)
        )
        q, t = link.transform.rotation, link.transform.translation
        skew = np.cross(np.eye(3), [q.x, q.y, q.z])
        rotation = np.eye(3) + 2 * q.w * skew + 2 * skew @ skew
        return rotation, np.array([t.x + WHEELBASE_M / 2, t.y, t.z])

    def steer(self, paint):
        """Steers by pure pursuit towards a point ahead, half a lane from the rightmost line."""
        paint = paint[:, 0] + 1j * paint[:, 1]
        ahead = paint[abs(abs(paint) - LOOK_AHEAD_M) < 0.2]
        if len(ahead):
            edge = ahead[np.angle(ahead).argmin()]
            line = paint[abs(paint - edge) < HALF_LANE_M]
            if len(line) < 3 or np.linalg.eigvalsh(np.cov(line.real, line.imag))[0] > 0.1**2:
                return  # this is no thin line, but a crossing or its stop line
            goals = LOOK_AHEAD_M * np.exp(1j * (np.angle(edge) + np.linspace(0, 0.8, 200)))
            clearance_m = abs(goals[:, None] - line).min(axis=1)
            goal = goals[abs(clearance_m - HALF_LANE_M).argmin()]
            self.curvature = 2 * goal.imag / LOOK_AHEAD_M**2

    def gap_m(self, points):
        """Returns the distance to the nearest obstacle on the arc that the car is driving."""
        x, y, z = points.T
        distance_m = np.hypot(x, y)
        beside_m = y - self.curvature * distance_m**2 / 2
        in_the_way = (x > 4) & (abs(beside_m) < 1) & (z > 0.3) & (z < 2)
        return distance_m[in_the_way].min(initial=math.inf)

    def red_light_m(self, lights):
        """Returns the distance to a point just past the stop line of a red or yellow light. It is
        infinite if there is no such light, or if the car is already on the line."""
        for head in lights.detections:
            state, *governs_ego = head.results
            if governs_ego and state.hypothesis.class_id in ("red", "yellow"):
                stop_line_m = governs_ego[0].pose.pose.position.x
                return stop_line_m + STOP_AT_M / 2 if stop_line_m > WHEELBASE_M else math.inf
        return math.inf


if __name__ == "__main__":
    rclpy.init()
    with suppress(KeyboardInterrupt, rclpy.executors.ExternalShutdownException):
        rclpy.spin(FollowLane())
