"""Defines the `carla-sync replay` command."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import Number
from carla_sync.errors import CarlaSyncError
from carla_sync.runtime import stop_on_signals


@command("carla-sync replay frames --rate 5 --loop")
@click.argument("folder", metavar="DIR", type=Path)
@click.option(
    "--rate",
    "rate_hz",
    metavar="HZ",
    default=10.0,
    show_default=True,
    type=Number(0.001, 1000),
    help="Publish this many frames per second.",
)
@click.option("--loop", is_flag=True, help="Start again at the end, until Ctrl-C.")
@click.option(
    "--recorded-stamps",
    is_flag=True,
    help="Keep the recorded timestamps. By default all messages of a frame are stamped with the "
    "current system time.",
)
@click.option(
    "--wait",
    "wait_s",
    metavar="S",
    default=5.0,
    show_default=True,
    type=Number(0, 10**6),
    help="Wait at most this many seconds for the first subscriber.",
)
def replay(folder: Path, rate_hz: float, loop: bool, recorded_stamps: bool, wait_s: float) -> None:
    """Publish an unpacked folder as ROS 2 topics.

    DIR is a folder that `unpack` wrote. Source your ROS 2 installation first.
    """
    if find_spec("rclpy") is None:
        raise CarlaSyncError("replay needs ROS 2; source /opt/ros/DISTRO/setup.bash first.")
    stop = stop_on_signals()
    from carla_sync.nodes.base import run_node
    from carla_sync.nodes.launching import use_dds_profiles
    from carla_sync.nodes.replay import Replay, ReplayNode

    use_dds_profiles()
    settings = Replay(folder, rate_hz, loop, recorded_stamps, wait_s, click.echo)
    run_node(partial(ReplayNode, settings), stop)
