"""Runs a rig on a simulator, synchronises its sensors and records them."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "rig": ("default", "A rig file, a shipped rig's name, or a recording's metadata.json."),
    "output": ("", "A new folder for the recording. By default a dated one under recordings/."),
    "simulator": ("", "The simulator: carla (the default), or builtin, which needs no server."),
    "interface": ("", "Topics and message types: standard or ros_bridge. Overrides the rig."),
    "host": ("localhost", "The CARLA server's host name or address."),
    "port": ("2000", "The CARLA server's port."),
    "duration": ("", "Length of the run, in simulated seconds. Overrides the rig."),
    "seed": ("", "Random seed for the traffic and the sensor noise. Overrides the rig."),
    "map": ("", "The map to load, such as Town03. Overrides the rig."),
    "weather": (
        "",
        "A CARLA weather preset, or values such as {cloudiness: 80}. Overrides the rig.",
    ),
    "threshold_ms": (
        "",
        "Largest timestamp difference within a synchronised frame, in ms. Overrides the rig.",
    ),
    "compression": ("", "How the bag is compressed: zstd or none. Overrides the rig."),
    "split_size_mb": ("", "Size in MB at which a new bag file starts. Overrides the rig."),
    "split_duration_s": ("", "Seconds after which a new bag file starts. Overrides the rig."),
    "storage": launching.STORAGE_ARGUMENT,
    "extra": ("", "A regular expression of other nodes' topics to store in the same bag."),
    "ego": (
        "",
        "The vehicle's name in topics and tf frames. By default the rig's, or ego_vehicle.",
    ),
    "speed": (
        "auto",
        "Limit on the real-time factor, or max for no limit. With auto, it is 1 while one of your "
        "nodes subscribes to a sensor, and max otherwise.",
    ),
    **launching.LOCKSTEP_ARGUMENTS,
    "control": ("autopilot", "Who drives: autopilot, or ros for the commands of your own node."),
    "paused": ("false", "Whether to start paused."),
    "record": ("true", "Whether to write a recording."),
    "rviz": ("false", "Whether to open rviz2."),
}


def build(values):
    of_recorder = {name: values.pop(name) for name in ("output", "extra", "storage")}
    rviz, record = values.pop("rviz"), values.pop("record")
    chosen = launching.changed(values, ARGUMENTS)
    followers = "sync,recorder" if record else "sync"
    nodes = [
        launching.node("bridge", in_run=True, sends_images=True, followers=followers, **chosen),
        launching.node("sync", in_run=True, sends_images=True),
    ]
    if record:
        nodes.append(launching.node("recorder", in_run=True, **of_recorder))
    else:
        launching.warn_of_unused(of_recorder)
    return launching.until_all_end(nodes, helpers=launching.viewer_and_rviz() if rviz else [])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build)
