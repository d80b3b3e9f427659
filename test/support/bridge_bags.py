"""A bag as CARLA's ros-bridge would record a built-in scene, following its source at e9063d9.

The simulator gives CARLA's raw data, and none of our encoders is used.
"""

from contextlib import closing

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from carla_sync.simulation.planning import sensor_requests
from support.foreign_bags import Messages

_TYPES = {
    "derived_object_msgs/Object": "std_msgs/Header header;uint32 id;uint8 detection_level;"
    "bool object_classified;geometry_msgs/Pose pose;geometry_msgs/Twist twist;"
    "geometry_msgs/Accel accel;geometry_msgs/Polygon polygon;shape_msgs/SolidPrimitive shape;"
    "uint8 classification;uint8 classification_certainty;uint32 classification_age",
    "derived_object_msgs/ObjectArray": "std_msgs/Header header;Object[] objects",
    "carla_msgs/CarlaActorInfo": "uint32 id;uint32 parent_id;string type;string rolename",
    "carla_msgs/CarlaActorList": "CarlaActorInfo[] actors",
    "carla_msgs/CarlaEgoVehicleControl": "std_msgs/Header header;float32 throttle;float32 steer;"
    "float32 brake;bool hand_brake;bool reverse;int32 gear;bool manual_gear_shift",
    "carla_msgs/CarlaEgoVehicleStatus": "std_msgs/Header header;float32 velocity;"
    "geometry_msgs/Accel acceleration;geometry_msgs/Quaternion orientation;"
    "CarlaEgoVehicleControl control",
}
# By today's tag: its number in CARLA 0.9.13, the only release that ros-bridge accepts, and its RGB.
_OLD_TAGS = {
    1: (7, (128, 64, 128)), 2: (8, (244, 35, 232)), 4: (11, (102, 102, 156)),
    10: (22, (145, 170, 100)), 11: (13, (70, 130, 180)), 12: (4, (220, 20, 60)),
    14: (10, (0, 0, 142)), 18: (10, (0, 0, 142)), 24: (6, (157, 234, 50)),
    25: (14, (81, 0, 81)),
}  # fmt: skip
_OPTICAL = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])


class _Bridge(Messages):
    def __init__(self, distribution):
        super().__init__(distribution == "noetic")
        if distribution == "foxy":
            self.store = get_typestore(Stores.ROS2_FOXY)
        for name, fields in _TYPES.items():
            self.define(name, fields.replace(";", "\n"))

    def vector(self, x=0.0, y=0.0, z=0.0, kind="Vector3"):
        return self.make(f"geometry_msgs/{kind}", x, -y, z)

    def turn(self, pose, then=None):
        turn = Rotation.from_euler("xyz", [pose.roll, -pose.pitch, -pose.yaw], degrees=True)
        turn = turn if then is None else turn * then
        return self.make("geometry_msgs/Quaternion", *turn.as_quat())

    def link(self, stamp_ns, parent, child, pose, then=None):
        placed = self.make("geometry_msgs/Transform", self.vector(*pose[:3]), self.turn(pose, then))
        header = self.header(stamp_ns, parent)
        link = self.make("geometry_msgs/TransformStamped", header, child, placed)
        return self.make("tf2_msgs/TFMessage", [link])

    def at_rest(self):
        return self.make("geometry_msgs/Accel", self.vector(), self.vector())

    def objects(self, stamp_ns, actors):
        """The pose is the actor's origin, and every vehicle is a car."""
        header, objects = self.header(stamp_ns, "map"), []
        for actor in actors:
            place = self.vector(*actor.pose[:3], "Point")
            polygon = self.make("geometry_msgs/Polygon", [])
            has_polygon = len(self.store.fielddefs["shape_msgs/msg/SolidPrimitive"][1]) == 3
            box = 1, 2 * np.array(actor.extent_m), *[polygon] * has_polygon
            objects.append(
                self.make(
                    "derived_object_msgs/Object",
                    *(header, actor.id, 0, True),
                    self.make("geometry_msgs/Pose", place, self.turn(actor.pose)),
                    self.make(
                        "geometry_msgs/Twist", self.vector(*actor.velocity_m_s), self.vector()
                    ),
                    *(self.at_rest(), polygon, self.make("shape_msgs/SolidPrimitive", *box)),
                    *(4 if actor.tag == "Pedestrians" else 6, 255, 1),
                )
            )
        return self.make("derived_object_msgs/ObjectArray", header, objects)

    def status(self, stamp_ns, tick):
        pedals = self.header(0, ""), 0.5, -0.25, 0.0, False, False, 2, False
        return self.make(
            "carla_msgs/CarlaEgoVehicleStatus",
            *(self.header(stamp_ns, "map"), np.linalg.norm(tick.ego_velocity_m_s)),
            *(self.at_rest(), self.turn(tick.ego_pose)),
            self.make("carla_msgs/CarlaEgoVehicleControl", *pedals),
        )

    def camera(self, stamp_ns, frame, sensor, bgra):
        encoding, kind = "bgra8", sensor.type.value
        if kind.endswith("depth"):
            encoding, bgra = "32FC1", np.float32(bgra @ [65536, 256, 1, 0] / (256**3 - 1) * 1000)
        elif kind.endswith("segmentation"):
            palette = np.zeros((256, 4), np.uint8)
            for tag, (_, rgb) in _OLD_TAGS.items():
                palette[tag] = *rgb[::-1], 255
            bgra = palette[bgra[..., 2]]
        height, width = bgra.shape[:2]
        focal_px = width / 2 / np.tan(np.radians(sensor.attributes["fov"]) / 2)
        k = [[focal_px, 0, width / 2], [0, focal_px, height / 2], [0, 0, 1]]
        info = self.camera_info(stamp_ns, k, [0] * 5)
        info.header, info.width, info.height = self.header(stamp_ns, frame), width, height
        yield f"/carla/{frame}/camera_info", info
        yield f"/carla/{frame}/image", self.image(stamp_ns, bgra, encoding, frame=frame)

    def wedge(self, stamp_ns, frame, scan):
        """It holds what one tick swept."""
        points = scan.points.copy()
        points["xyz"][:, 1] *= -1
        fields = [(name, "f4") for name in ("x", "y", "z", "intensity")]
        if "tag" in points.dtype.names:
            points["tag"] = [_OLD_TAGS[tag][0] for tag in points["tag"]]
            fields[3:] = ("CosAngle", "f4"), ("ObjIdx", "u4"), ("ObjTag", "u4")
        return self.cloud(stamp_ns, points.view(fields), dense=False, frame=frame)


def write_bridge_bag(path, rig, simulator, distribution="humble", blueprints=None, without=()):
    """The ego is named hero. `without` lists topics that the user did not record."""
    bridge, connections = _Bridge(distribution), {}
    sensors = [s for s in sensor_requests(rig) if s.id in {one.id for one in rig.sensors}]
    writer = rosbag1.Writer(path) if bridge.ros1 else rosbag2.Writer(path, version=8)
    with writer, closing(simulator):
        ego_id = simulator.start(rig.scenario, sensors).ego_id
        for _ in range(round(rig.scenario.duration * rig.scenario.tick_hz)):
            tick = simulator.tick()
            stamp_ns = round(tick.elapsed_s * 1e9)
            for topic, message in _messages(bridge, tick, stamp_ns, sensors, ego_id, blueprints):
                if topic not in without:
                    if topic not in connections:
                        kind = message.__msgtype__
                        connections[topic] = writer.add_connection(
                            topic, kind, typestore=bridge.store
                        )
                    writer.write(connections[topic], stamp_ns, bridge.serialise(message))
    return path


def _messages(bridge, tick, stamp_ns, sensors, ego_id, blueprints):
    actors = tick.actors()
    yield "/tf", bridge.link(stamp_ns, "map", "hero", tick.ego_pose)
    yield "/carla/hero/vehicle_status", bridge.status(stamp_ns, tick)
    yield "/carla/objects", bridge.objects(stamp_ns, actors)
    yield "/carla/hero/objects", bridge.objects(stamp_ns, [a for a in actors if a.id != ego_id])
    if blueprints:
        listed = [
            bridge.make("carla_msgs/CarlaActorInfo", i, 0, n, "") for i, n in blueprints.items()
        ]
        yield "/carla/actor_list", bridge.make("carla_msgs/CarlaActorList", listed)
    for sensor in sensors:
        parent, frame = ("map", sensor.id) if sensor.is_fixed else ("hero", f"hero/{sensor.id}")
        optical, raw = _OPTICAL if sensor.type.is_camera else None, tick.measure(sensor.id)
        yield "/tf", bridge.link(stamp_ns, parent, frame, sensor.mount, optical)
        if sensor.type.is_camera:
            yield from bridge.camera(stamp_ns, frame, sensor, raw)
        else:
            yield f"/carla/{frame}", bridge.wedge(stamp_ns, frame, raw)
