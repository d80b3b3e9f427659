"""Defines each interface's topics that belong to no sensor, such as odometry and boxes.

A new topic is one more `Output` in `standard.py` or `ros_bridge.py`.
"""

from carla_sync.rig.model import Rig
from carla_sync.simulation.outputs import ros_bridge, standard
from carla_sync.simulation.outputs.base import Output
from carla_sync.simulation.protocol import WorldInfo

_TABLES = {"standard": standard.outputs, "ros_bridge": ros_bridge.outputs}


def run_outputs(rig: Rig, world: WorldInfo | None = None) -> list[Output]:
    """Lists the outputs of the rig's interface. Without a world, it leaves out those that depend on
    what the world holds."""
    return list(_TABLES[rig.interface](rig, world))
