"""Defines each interface's topics that belong to no sensor, such as odometry and boxes.

A new topic is one more `Output` in `standard.py` or `ros_bridge.py`.
"""

from carla_sync.rig.model import Rig
from carla_sync.simulation.outputs import ros_bridge, standard
from carla_sync.simulation.outputs.base import Output
from carla_sync.simulation.protocol import WorldInfo

_TABLES = {"standard": standard.outputs, "ros_bridge": ros_bridge.outputs}


def run_outputs(rig: Rig, world: WorldInfo | None = None) -> list[Output]:
    """Lists the topics that belong to no sensor, such as odometry and boxes, for the rig's
    interface (standard or ros_bridge). If `world` is None, it leaves out the topics that depend on
    the world's contents."""
    return list(_TABLES[rig.interface](rig, world))
