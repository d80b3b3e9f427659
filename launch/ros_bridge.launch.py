"""Takes the place of the launch files of CARLA's ros-bridge and of carla_spawn_objects."""

import json
import math

from launch.logging import get_logger

from carla_sync.nodes import launching
from carla_sync.nodes.launching import RunFailed

ARGUMENTS = {
    "host": ("localhost", "The CARLA server's host name or address."),
    "port": ("2000", "The CARLA server's port."),
    "timeout": ("", "Seconds to wait for the server. By default 20."),
    "town": ("", "The map to load. By default Town01."),
    "passive": ("false", "Whether another client ticks the world and spawns the vehicle."),
    "synchronous_mode": (
        "true",
        "Whether CARLA runs in synchronous mode, ticked by the bridge node.",
    ),
    "synchronous_mode_wait_for_vehicle_control_command": (
        "false",
        "Whether each tick waits up to a second for a vehicle command.",
    ),
    "fixed_delta_seconds": ("", "The length of a tick in seconds. By default 0.05."),
    "register_all_sensors": ("", "Has no effect: other clients' sensors are never published."),
    "objects_definition_file": ("", "An objects.json or a rig. By default ros-bridge's sensors."),
    "role_name": ("", "The vehicle's role name, and its name in topics. By default its id."),
    "ego_vehicle_role_name": ("", "The same as role_name."),
    "vehicle_filter": (
        "vehicle.*",
        "One blueprint id for the vehicle. Overrides the objects file.",
    ),
    "spawn_point": (
        "None",
        "The start pose as x,y,z,roll,pitch,yaw, in ROS axes and degrees. Overrides the file.",
    ),
    "spawn_point_ego_vehicle": ("None", "The same as spawn_point."),
    "spawn_sensors_only": ("false", "Whether to put the sensors on another client's vehicle."),
    "control_id": (
        "control",
        "Set it to None so that rviz2's /initialpose cannot move the vehicle.",
    ),
    "simulator": ("", "The simulator: carla (the default), or builtin, which needs no server."),
    "top_speed": (
        "",
        "The built-in car's speed at full throttle, in m/s. By default 10, which "
        "carla_twist_to_control assumes.",
    ),
    "duration": ("", "Length of the run, in simulated seconds. By default it runs until Ctrl-C."),
    "speed": ("1", "Limit on the real-time factor, or max for no limit."),
    **launching.LOCKSTEP_ARGUMENTS,
    "record": ("false", "Whether to write a recording."),
    "output": ("", "A new folder for the recording. By default a dated one under recordings/."),
}


def warn(sentence):
    get_logger("carla_sync").warning(sentence)


def numbers(name, text, count, wanted):
    try:
        found = [float(part) for part in text.split(",")]
    except ValueError:
        found = []
    if len(found) != count or not all(map(math.isfinite, found)):
        raise RunFailed(f"Bad {name} {text!r}; give {wanted}.")
    return found


def either(values, *names):
    """Returns the value of an argument that ros-bridge's launch files have under two names."""
    given = {values[name] for name in names} - {ARGUMENTS[names[0]][0]}
    if len(given) > 1:
        raise RunFailed(f"{' and '.join(names)} disagree; give only one of them.")
    return given.pop() if given else None


def has_rig(values):
    return values["objects_definition_file"].endswith((".yaml", ".yml", "metadata.json"))


def world_keys(values):
    """Translates the arguments that describe the world to the keys of a rig."""
    keys = {"timeout_s": values["timeout"] or None, "map": values["town"] or None}
    if values["town"].endswith(".xodr"):
        raise RunFailed("town takes no OpenDRIVE file; load it yourself, and use passive:=True.")
    if text := values["fixed_delta_seconds"]:
        (step_s,) = numbers("fixed_delta_seconds", text, 1, "seconds")
        if not 0.001 <= step_s <= 1:
            raise RunFailed(f"Bad fixed_delta_seconds {text!r}; give from 0.001 to 1.")
        keys["tick_hz"] = round(1 / step_s, 6)
    if values["spawn_sensors_only"] and not values["passive"]:
        warn("With spawn_sensors_only, the bridge does not tick the world, as with passive.")
    if values["passive"] or values["spawn_sensors_only"]:
        keys["timing"] = "follow"
    elif not values["synchronous_mode"]:
        keys["timing"] = "variable"
    # A rig has its own map and traffic. ros-bridge loads Town01, and spawns no traffic.
    if not has_rig(values):
        keys |= {"traffic_density": 0, "walkers": 0}
        if not keys["map"] and values["simulator"] != "builtin":
            keys["map"] = "Town01"
    return keys


def vehicle_keys(values):
    """Translates the arguments that describe the vehicle to the keys of a rig."""
    keys = {}
    if role := either(values, "role_name", "ego_vehicle_role_name"):
        if "," in role:
            raise RunFailed(f"A run has one vehicle, so give one role name, not {role}.")
        keys["ego"] = keys["role_name"] = role.strip("[]'\" ")
    if (blueprint := values["vehicle_filter"]) != ARGUMENTS["vehicle_filter"][0]:
        if "*" in blueprint:
            raise RunFailed("vehicle_filter takes one blueprint, such as vehicle.tesla.model3.")
        keys["vehicle"] = blueprint
    if text := either(values, "spawn_point", "spawn_point_ego_vehicle"):
        x, y, z, roll, pitch, yaw = numbers("spawn_point", text, 6, "x,y,z,roll,pitch,yaw")
        if roll or pitch:
            warn("The vehicle starts level, so the roll and pitch of spawn_point have no effect.")
        keys["spawn_point"] = {"x": x, "y": -y, "z": z, "yaw": -yaw}
    # carla_twist_to_control has no feedback: it presses the throttle by a tenth for each m/s.
    assumed_m_s = 10 if values["simulator"] == "builtin" and not has_rig(values) else None
    keys["top_speed"] = values["top_speed"] or assumed_m_s
    return keys


def warn_of_unused(values, keys):
    sensors = values["register_all_sensors"]
    if sensors and launching.flag("register_all_sensors", sensors):
        warn("register_all_sensors has no effect: other clients' sensors are not published.")
    if keys.get("timing") == "follow":
        names = "town", "vehicle_filter", "spawn_point", "spawn_point_ego_vehicle"
        if given := launching.changed({name: values[name] for name in names}, ARGUMENTS):
            warn(f"The other client sets up the world, so {', '.join(given)} has no effect.")
    if not values["record"]:
        launching.warn_of_unused({"output": values["output"]})


def build(values):
    keys, record = world_keys(values) | vehicle_keys(values), values["record"]
    warn_of_unused(values, keys)
    keys["until_stopped"] = not values["duration"]
    if not record:  # our own boxes cost a depth camera for each colour camera
        keys["boxes"] = "none"
    waits = values["synchronous_mode_wait_for_vehicle_control_command"]
    shared = "host", "port", "simulator", *launching.LOCKSTEP_ARGUMENTS
    bridge = launching.node(
        "bridge",
        in_run=True,
        sends_images=True,
        interface="ros_bridge",
        control="ros",
        rig=values["objects_definition_file"] or "ros_bridge",
        rig_overrides=json.dumps({key: value for key, value in keys.items() if value is not None}),
        duration=values["duration"],
        speed=values["speed"],
        command_timeout_s="1" if waits else "",
        initial_pose_topic="" if values["control_id"] == "None" else "initialpose",
        followers="sync,recorder" if record else "",
        **launching.changed({name: values[name] for name in shared}, ARGUMENTS),
    )
    if not record:
        return launching.until_all_end([bridge])
    sync = launching.node("sync", in_run=True, sends_images=True)
    recorder = launching.node("recorder", in_run=True, output=values["output"])
    return launching.until_all_end([bridge, sync, recorder])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build)
