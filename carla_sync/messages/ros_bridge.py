"""Defines the messages of carla_msgs and derived_object_msgs, which CARLA's ros-bridge
publishes."""

OBJECT = "derived_object_msgs/msg/Object"
OBJECTS = "derived_object_msgs/msg/ObjectArray"
ACTOR_LIST = "carla_msgs/msg/CarlaActorList"
COLLISION = "carla_msgs/msg/CarlaCollisionEvent"
CONTROL = "carla_msgs/msg/CarlaControl"
LANE_INVASION = "carla_msgs/msg/CarlaLaneInvasionEvent"
LIGHT_INFOS = "carla_msgs/msg/CarlaTrafficLightInfoList"
LIGHT_STATES = "carla_msgs/msg/CarlaTrafficLightStatusList"
STATUS = "carla_msgs/msg/CarlaStatus"
VEHICLE_CONTROL = "carla_msgs/msg/CarlaEgoVehicleControl"
VEHICLE_INFO = "carla_msgs/msg/CarlaEgoVehicleInfo"
VEHICLE_STATUS = "carla_msgs/msg/CarlaEgoVehicleStatus"
WEATHER = "carla_msgs/msg/CarlaWeatherParameters"
WHEEL = "carla_msgs/msg/CarlaEgoVehicleInfoWheel"
WORLD_INFO = "carla_msgs/msg/CarlaWorldInfo"

INSTALL_STEPS = {
    "carla_msgs": "Clone https://github.com/carla-simulator/ros-carla-msgs into your workspace's "
    "src folder, build it with colcon, and source the workspace again.",
    "derived_object_msgs": "Run `sudo apt install ros-$ROS_DISTRO-derived-object-msgs`, or build "
    "that package from https://github.com/astuff/astuff_sensor_msgs.",
}
# Where a serialised CarlaStatus has `synchronous_mode_running`.
_RUNNING_BYTE = 17

# The fields in wire order, from carla_msgs 1.3.0 and derived_object_msgs 4. Constants take no
# bytes, so they are left out.
FIELDS = {
    "carla_msgs/msg/CarlaActorInfo": "uint32 id;uint32 parent_id;string type;string rolename",
    ACTOR_LIST: "CarlaActorInfo[] actors",
    COLLISION: "std_msgs/Header header;uint32 other_actor_id;geometry_msgs/Vector3 normal_impulse",
    LANE_INVASION: "std_msgs/Header header;int32[] crossed_lane_markings",
    "carla_msgs/msg/CarlaBoundingBox": "geometry_msgs/Vector3 center;geometry_msgs/Vector3 size",
    "carla_msgs/msg/CarlaTrafficLightInfo": "uint32 id;geometry_msgs/Pose transform;"
    "CarlaBoundingBox trigger_volume",
    LIGHT_INFOS: "CarlaTrafficLightInfo[] traffic_lights",
    "carla_msgs/msg/CarlaTrafficLightStatus": "uint32 id;uint8 state",
    LIGHT_STATES: "CarlaTrafficLightStatus[] traffic_lights",
    STATUS: "uint64 frame;float32 fixed_delta_seconds;bool synchronous_mode;"
    "bool synchronous_mode_running",
    VEHICLE_CONTROL: "std_msgs/Header header;float32 throttle;float32 steer;float32 brake;"
    "bool hand_brake;bool reverse;int32 gear;bool manual_gear_shift",
    WHEEL: "float32 tire_friction;float32 damping_rate;"
    "float32 max_steer_angle;float32 radius;float32 max_brake_torque;"
    "float32 max_handbrake_torque;geometry_msgs/Vector3 position",
    VEHICLE_INFO: "uint32 id;string type;string rolename;CarlaEgoVehicleInfoWheel[] wheels;"
    "float32 max_rpm;float32 moi;float32 damping_rate_full_throttle;"
    "float32 damping_rate_zero_throttle_clutch_engaged;"
    "float32 damping_rate_zero_throttle_clutch_disengaged;bool use_gear_autobox;"
    "float32 gear_switch_time;float32 clutch_strength;float32 mass;float32 drag_coefficient;"
    "geometry_msgs/Vector3 center_of_mass",
    VEHICLE_STATUS: "std_msgs/Header header;float32 velocity;geometry_msgs/Accel acceleration;"
    "geometry_msgs/Quaternion orientation;CarlaEgoVehicleControl control",
    WORLD_INFO: "string map_name;string opendrive",
    OBJECT: "std_msgs/Header header;uint32 id;uint8 detection_level;"
    "bool object_classified;geometry_msgs/Pose pose;geometry_msgs/Twist twist;"
    "geometry_msgs/Accel accel;geometry_msgs/Polygon polygon;shape_msgs/SolidPrimitive shape;"
    "uint8 classification;uint8 classification_certainty;uint32 classification_age",
    OBJECTS: "std_msgs/Header header;Object[] objects",
}

# Before Humble, and in ROS 1, a SolidPrimitive had no polygon. These types read such bags.
OLDER_OBJECTS = "older_msgs/msg/ObjectArray"
OLDER_FIELDS = {
    "older_msgs/msg/SolidPrimitive": "uint8 type;float64[] dimensions",
    "older_msgs/msg/Object": FIELDS["derived_object_msgs/msg/Object"].replace("shape_msgs/", ""),
    OLDER_OBJECTS: FIELDS[OBJECTS],
}


def as_paused(status: bytes) -> bytes:
    """Returns a serialised CarlaStatus that says that the run is paused at the same frame."""
    return status[:_RUNNING_BYTE] + b"\0" + status[_RUNNING_BYTE + 1 :]


def is_paused(status: bytes) -> bool:
    return status == as_paused(status)
