"""collect.launch.py with the slow recorder."""

from pathlib import Path

from launch.actions import ExecuteProcess

from carla_sync.nodes import launching


def build(values):
    script = Path(__file__).with_name("slow_recorder.py")
    recorder = ExecuteProcess(
        cmd=[
            values["python"],
            str(script),
            "--ros-args",
            "-p",
            f"output:={values['output']}",
            "-p",
            f"local_memory:={values['local_memory']}",
        ],
        additional_env=launching.dds_profiles(sends_images=False) | launching.THIS_LAUNCH,
        output="screen",
    )
    bridge = launching.node("bridge", sends_images=True, rig=values["rig"], simulator="builtin")
    return launching.until_all_end([bridge, launching.node("sync", sends_images=True), recorder])


def generate_launch_description():
    return launching.describe(
        dict.fromkeys(("rig", "output", "python", "local_memory"), (None, "")), build
    )
