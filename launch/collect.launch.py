"""Runs a rig on a simulator, aligns its sensors and records them."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "rig": ("default", "A rig file, a shipped rig's name, or a recording's metadata.json."),
    "output": ("", "A new folder. By default a dated one under recordings/."),
    "simulator": ("", "carla (the default) or builtin."),
    "duration": ("", "Simulated seconds, in place of the rig's."),
    "seed": ("", "In place of the rig's."),
    "host": ("localhost", "The CARLA server."),
    "port": ("2000", "The CARLA server's port."),
    "record": ("true", "Whether to write a recording."),
    "rviz": ("false", "Whether to open rviz2."),
}


def build(values):
    output, rviz = values.pop("output"), values.pop("rviz")
    nodes = [
        launching.node("bridge", sends_images=True, **values),
        launching.node("sync", sends_images=True),
    ]
    if values["record"]:
        nodes.append(launching.node("recorder", output=output))
    return launching.until_all_end(nodes, helpers=launching.viewer_and_rviz() if rviz else [])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build)
