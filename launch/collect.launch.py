"""Runs a rig on a simulator, aligns its sensors and records them."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "rig": ("default", "A rig file, a shipped rig's name, or a recording's metadata.json."),
    "output": ("", "A new folder. By default a dated one under recordings/."),
    "simulator": ("", "carla (the default) or builtin."),
    "interface": ("", "standard or ros_bridge, in place of the rig's."),
    "host": ("localhost", "The CARLA server."),
    "port": ("2000", "The CARLA server's port."),
    "duration": ("", "Simulated seconds, in place of the rig's."),
    "seed": ("", "In place of the rig's."),
    "map": ("", "In place of the rig's."),
    "weather": ("", "A preset, or values such as {cloudiness: 80}, in place of the rig's."),
    "threshold_ms": ("", "The largest gap that still matches, in place of the rig's."),
    "compression": ("", "zstd or none, in place of the rig's."),
    "split_size_mb": ("", "Start a new file at this size, in place of the rig's."),
    "split_duration_s": ("", "Start a new file after this long, in place of the rig's."),
    "storage": launching.STORAGE_ARGUMENT,
    "extra": ("", "A regular expression of other nodes' topics to store in the same bag."),
    "ego": ("", "In place of ego_vehicle, in topics and frames."),
    "speed": (
        "auto",
        "The most simulated seconds a second, or max. With auto that is max, and 1 while another "
        "node subscribes to a sensor.",
    ),
    **launching.LOCKSTEP_ARGUMENTS,
    "control": ("autopilot", "Who drives: autopilot or ros."),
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
