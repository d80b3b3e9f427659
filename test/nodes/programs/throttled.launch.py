"""collect.launch.py with the slow recorder."""

from functools import partial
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
        ],
        additional_env=launching.dds_profiles(sends_images=False) | launching.THIS_RUN,
        output="screen",
    )
    node = partial(launching.node, in_run=True, sends_images=True)
    bridge = node("bridge", rig=values["rig"], simulator="builtin", followers="sync,recorder")
    return launching.until_all_end([bridge, node("sync"), recorder])


def generate_launch_description():
    return launching.describe(dict.fromkeys(("rig", "output", "python"), (None, "")), build)
