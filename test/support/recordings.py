"""Reads a recording with rosbags and the definitions stored in it, using none of our code."""

import csv
import json
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

P = "/carla/ego_vehicle"
LATCHED = ("/tf_static", "/carla/map", "/carla/markers/static")
_FIELD_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}
_PIXEL_TYPES = {"bgr8": "u1", "bgra8": "u1", "mono8": "u1", "32FC1": "f4", "32SC1": "i4"}
_typestores = {}


@contextmanager
def open_bag(path, typestore=None):
    """Opens a bag with rosbags. Bags that hold the same definitions share their decoders, which
    take longer to compile than most bags take to read."""
    with AnyReader([path], default_typestore=typestore) as reader:
        definitions = repr(sorted(reader.typestore.fielddefs.items()))
        reader.typestore = _typestores.setdefault(definitions, reader.typestore)
        yield reader


class Recorded:
    """Topics that do not start with a slash are under the ego's prefix."""

    def __init__(self, folder, typestore=None):
        """Humble's SQLite files hold no definitions, and so need a `typestore`."""
        self.folder = folder
        self.sidecar = json.loads((folder / "metadata.json").read_text())
        self.raw = defaultdict(list)
        self.log_times = defaultdict(list)
        self._decoded = defaultdict(list)
        with open_bag(folder, typestore) as reader:
            self.listed = {c.topic: c.msgcount for c in reader.connections}
            for connection, log_time, data in reader.messages():
                self.raw[connection.topic].append(bytes(data))
                self.log_times[connection.topic].append(log_time)
                self._decoded[connection.topic].append(reader.deserialize(data, connection.msgtype))

    def __getitem__(self, topic):
        return self._decoded[topic if topic.startswith("/") else f"{P}/{topic}"]

    def stamps(self, topic):
        return [stamp(message) for message in self[topic]]

    def at(self, topic, stamp_ns):
        return self[topic][self.stamps(topic).index(stamp_ns)]

    def table(self):
        with (self.folder / "sync_timestamps.csv").open() as file:
            return list(csv.DictReader(file))

    def ego_from(self, frame_id, top="ego_vehicle"):
        links = {t.child_frame_id: t for t in self["/tf_static"][0].transforms}
        result = np.eye(4)
        while frame_id != top:
            link = links[frame_id]
            result = matrix(link.transform.translation, link.transform.rotation) @ result
            frame_id = link.header.frame_id
        return result

    def map_from(self, frame_id, stamp_ns):
        fixed = (s for s in self.sidecar["sensors"].values() if s.get("attach_to") == "world")
        if any(sensor["frame_id"] == frame_id for sensor in fixed):
            return self.ego_from(frame_id, "map")
        (link,) = (m.transforms[0] for m in self["/tf"] if stamp(m.transforms[0]) == stamp_ns)
        return matrix(link.transform.translation, link.transform.rotation) @ self.ego_from(frame_id)

    def cloud_in_map(self, message):
        return moved(self.map_from(message.header.frame_id, stamp(message)), xyz(cloud(message)))

    def depth_errors(self, cloud_message, camera_id):
        """Each LiDAR point's depth minus that of the pixel it lands on."""
        stamp_ns = stamp(cloud_message)
        info = self.at(f"{camera_id}/camera_info", stamp_ns)
        depth = image(self.at(f"{camera_id}/image", stamp_ns))
        camera_from_ego = np.linalg.inv(self.ego_from(info.header.frame_id))
        camera_from_lidar = camera_from_ego @ self.ego_from(cloud_message.header.frame_id)
        points = moved(camera_from_lidar, xyz(cloud(cloud_message)))
        points = points[points[:, 2] > 0.5]
        u, v = np.rint((points @ info.k.reshape(3, 3).T)[:, :2] / points[:, 2:]).astype(int).T
        inside = (u >= 0) & (u < info.width) & (v >= 0) & (v < info.height)
        return points[inside, 2] - depth[v[inside], u[inside]]

    def assert_accounted_for(self):
        """The bag, metadata.yaml and the sidecar agree, and nothing is unexplained."""
        for topic, entry in self.sidecar["topics"].items():
            assert entry["written"] == len(self.raw[topic]) == self.listed[topic], topic
            assert entry["expected"] == entry["written"] + sum(entry["left_out"].values()), topic


def stamp(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def triple(vector):
    return np.array([vector.x, vector.y, vector.z])


def matrix(position, quaternion):
    result = np.eye(4)
    result[:3, :3] = Rotation.from_quat([*triple(quaternion), quaternion.w]).as_matrix()
    result[:3, 3] = triple(position)
    return result


def moved(transform, points):
    return points @ transform[:3, :3].T + transform[:3, 3]


def cloud(message):
    layout = {
        "names": [field.name for field in message.fields],
        "formats": [_FIELD_TYPES[field.datatype] for field in message.fields],
        "offsets": [field.offset for field in message.fields],
        "itemsize": message.point_step,
    }
    return np.frombuffer(message.data.tobytes(), np.dtype(layout))


def xyz(points):
    return np.column_stack([points[axis] for axis in "xyz"]).astype(float)


def image(message):
    pixels = np.frombuffer(message.data.tobytes(), _PIXEL_TYPES[message.encoding])
    shape = (message.height, message.width)
    return pixels.reshape(*shape, -1) if "bgr" in message.encoding else pixels.reshape(shape)


def inside_box(detection, points_in_map, slack_m=0.0):
    box = detection.bbox
    local = moved(np.linalg.inv(matrix(box.center.position, box.center.orientation)), points_in_map)
    return (abs(local) <= triple(box.size) / 2 + slack_m).all(axis=1)


def figure(detection, name):
    (result,) = (r for r in detection.results if r.hypothesis.class_id == name)
    return triple(result.pose.pose.position)
