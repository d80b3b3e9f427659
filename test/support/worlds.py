"""Scenes with known answers for the built-in simulator, and a way to record them."""

from carla_sync.collect import collect
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import Street
from carla_sync.simulation.builtin.world import Body, Cuboid, World, standing
from support.recordings import Recorded

AT_REST = standing(CarlaPose())


def record(folder, rig, simulator=None, **options):
    collect(rig, simulator or BuiltinSimulator(), folder, **options)
    return Recorded(folder)


def scene(*bodies, ego=AT_REST):
    """Poses are CARLA's: y is to the right."""
    return BuiltinSimulator(lambda _scenario: Street(World(ego, bodies), 0, 0, 0))


def straight(speed_m_s, x=0.0, y=0.0):
    return lambda t: CarlaPose(x + speed_m_s * t, y)


def wall(x, half_width=60.0, y=0.0):
    """Its near face is at x."""
    block = Cuboid((0.5, 0, 10), (0.5, half_width, 10), "Walls", (0, 0, 200))
    return Body([block], standing(CarlaPose(x, y)))


def car(actor_id, motion):
    """4 x 2 x 1.5 m."""
    return Body([Cuboid((0, 0, 0.75), (2, 1, 0.75), "Car", (200, 0, 0))], motion, actor_id)
