"""Defines the options that commands share, for choosing, synchronising and projecting sensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from carla_sync.cli.help import SectionOption
from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.dataset.cameras.projection import ProjectionOptions
    from carla_sync.dataset.lidars.sweeps import Deskewing
    from carla_sync.dataset.matching_options import Matching

# Stamps plus an offset must stay within 64 bits.
_MAX_NS = 4_500_000_000 * 10**9

Command = TypeVar("Command", bound=Callable[..., None])

output_folder = click.option(
    "-o", "--output", required=True, type=Path, metavar="DIR", help="Write to this new folder."
)


class Number(click.FloatRange):
    """Accepts a number within bounds. Unlike click's own range, it refuses NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def count(least: int) -> click.IntRange:
    """Returns the type of a whole number from `least` up, small enough for NumPy to hold."""
    return click.IntRange(least, 10**9)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_common = partial(
    click.option, cls=SectionOption, section="Choosing a bag's topics and synchronising them"
)
_rare = partial(click.option, cls=SectionOption, section="Rarely needed, for unusual bags")

matching_options = _together(
    _common(
        "--reference",
        metavar="TOPIC",
        help="Synchronise the other topics to this one. Each of its messages makes one frame, with "
        "the messages nearest to it in time.  [default: the only LiDAR, or else the only colour "
        "camera]",
    ),
    _common(
        "--topic",
        "topics",
        multiple=True,
        metavar="TOPIC",
        help="Use this image, cloud, IMU, GNSS or odometry topic. Repeat it for more.  [default: "
        "every sensor that the command uses]",
    ),
    _common(
        "--optional",
        multiple=True,
        metavar="TOPIC",
        help="Use this topic too, but do not drop a synchronised frame that has no message from "
        "it. Repeat it for more.",
    ),
    _common(
        "--threshold-ms",
        metavar="N",
        help="Synchronise messages that are at most this many milliseconds from the --reference "
        "topic's timestamp.  [default: the value used when recording, or else 50]",
    ),
    _common(
        "--offset",
        "offsets",
        multiple=True,
        metavar="TOPIC=SECONDS",
        help="Add these seconds to a topic's timestamps before synchronising. An offset of 0 "
        "accepts the timestamps even if they seem to be on another clock. Repeat it for more "
        "topics.",
    ),
    _rare(
        "--receive-time",
        multiple=True,
        metavar="TOPIC",
        help="Synchronise this topic by the times at which its messages were received, not by "
        "their header stamps.",
    ),
    _rare(
        "--sweep-instant",
        type=click.Choice(["start", "middle", "end"]),
        help="Synchronise point clouds by this instant of the LiDAR's sweep, found from their "
        "per-point times.  [default: the header stamp]",
    ),
    _rare(
        "--keep-partial-sweeps",
        is_flag=True,
        help="Do not merge point clouds that each cover part of a LiDAR revolution into full "
        "sweeps.",
    ),
    _common(
        "--start",
        metavar="S",
        default="0",
        help="Start this many seconds after the first message of the --reference topic.  [default: "
        "0]",
    ),
    _common(
        "--end",
        metavar="S",
        help="Stop this many seconds after the first message of the --reference topic.  [default: "
        "the end of the bag]",
    ),
    _common(
        "--every",
        type=count(1),
        default=1,
        metavar="N",
        help="Keep only every Nth synchronised frame.  [default: 1]",
    ),
    _rare(
        "--encoding",
        "encodings",
        multiple=True,
        metavar="TOPIC=NAME",
        help="Decode a topic's images with this encoding, not the one that they declare.",
    ),
    _rare(
        "--base-frame",
        metavar="FRAME",
        help="Use this tf frame as the vehicle, such as base_link.  [default: detected]",
    ),
    _rare(
        "--world-frame",
        metavar="FRAME",
        help="Use this tf frame as the world, such as map or odom.  [default: detected]",
    ),
    _rare(
        "--poses",
        metavar="TOPIC",
        help="Read the vehicle's poses from this topic, or give `none` to ignore the recorded "
        "poses.  [default: detected]",
    ),
    _rare(
        "--lidar-up",
        type=click.Choice(["x", "-x", "y", "-y", "z", "-z"]),
        help="Name the LiDAR's axis that points most nearly up.  [default: detected]",
    ),
    _rare(
        "--camera-axes",
        type=click.Choice(["optical", "body"]),
        help="Say whether the cameras' tf frames have z forward (optical) or x forward (body).  "
        "[default: detected]",
    ),
    _rare(
        "--trust",
        multiple=True,
        metavar="CODE",
        help="Skip one check of the data, and use the data as recorded. Name the check by its code "
        "in the output of `inspect`, such as wrong-poses.",
    ),
)
server_options = _together(
    click.option(
        "--host",
        metavar="HOST",
        default="localhost",
        show_default=True,
        help="Connect to the CARLA server on this host.",
    ),
    click.option(
        "--port",
        metavar="PORT",
        default=2000,
        show_default=True,
        type=click.IntRange(1, 65535),
        help="Connect to the CARLA server on this port.",
    ),
)

point_time_options = _together(
    _rare(
        "--time-unit",
        type=click.Choice(["seconds", "milliseconds", "microseconds", "nanoseconds"]),
        help="Read the per-point times in this unit.  [default: detected]",
    ),
    _rare(
        "--stamp-marks",
        type=click.Choice(["start", "middle", "end"]),
        help="Say which instant of the sweep a cloud's header stamp marks.  [default: detected]",
    ),
)
# These options say how to read a camera's model and a LiDAR's sweeps.
sensor_model_options = _together(
    _rare(
        "--rectified/--not-rectified",
        default=None,
        help="Project with camera_info's P for rectified images, or with K and D for raw ones.  "
        "[default: detected]",
    ),
    _rare(
        "--deskew/--no-deskew",
        default=True,
        help="Correct each sweep for the vehicle's motion, using its point times.  [default: on]",
    ),
    point_time_options,
)
projection_options = _together(
    click.option(
        "--camera",
        "cameras",
        multiple=True,
        metavar="NAME",
        help="Use this camera, given by its id or topic. Repeat it for more.  [default: chosen "
        "from the source]",
    ),
    click.option(
        "--extrinsics",
        multiple=True,
        type=Path,
        metavar="FILE",
        help="Use this calibration file instead of the camera's recorded transform. Repeat it "
        "for more cameras.",
    ),
    sensor_model_options,
)


def matching_from(options: Mapping[str, Any]) -> "Matching":
    """Builds, from a command's parsed options, the settings that choose a bag's topics and
    synchronise them by timestamp."""
    from carla_sync.dataset.formats.extrinsics import read_time_offsets
    from carla_sync.dataset.matching_options import Matching

    time_offsets = read_time_offsets(options.get("extrinsics", ()), options.get("cameras", ()))
    if initial := options.get("initial"):  # it belongs to the sensor being calibrated
        moved = options.get("lidar" if "to" in options else "imu" if "imu" in options else "camera")
        files = read_time_offsets([initial], [moved] if moved else [])
        time_offsets = tuple(file._replace(sensor="") for file in files)
    threshold, end = options["threshold_ms"], options["end"]
    matching = Matching(
        reference=options["reference"],
        topics=options["topics"],
        optional=options["optional"],
        threshold_ns=None if threshold is None else _as_ns("--threshold-ms", threshold, 10**6),
        offsets_ns=offsets_from(options["offsets"]),
        receive_time=options["receive_time"],
        encodings=_by_topic("--encoding", options["encodings"]),
        sweep_instant=options["sweep_instant"],
        keep_partial_sweeps=options["keep_partial_sweeps"],
        start_ns=_as_ns("--start", options["start"], 10**9),
        end_ns=None if end is None else _as_ns("--end", end, 10**9),
        every=options["every"],
        base_frame=options["base_frame"],
        world_frame=options["world_frame"],
        time_offsets=time_offsets,
        poses=options["poses"],
        lidar_up=options["lidar_up"],
        camera_axes=options["camera_axes"],
        trust=options["trust"],
    )
    if matching.end_ns is not None and matching.end_ns <= matching.start_ns:
        raise BadInputError("The time window is empty; make --end larger than --start.")
    return matching


def offsets_from(entries: Sequence[str]) -> dict[str, int]:
    """Converts TOPIC=SECONDS entries into an offset in nanoseconds for each topic."""
    return {
        topic: _as_ns("--offset", seconds, 10**9, signed=True)
        for topic, seconds in _by_topic("--offset", entries).items()
    }


def deskewing_from(options: Mapping[str, Any]) -> "Deskewing":
    from carla_sync.dataset.lidars.sweeps import Deskewing

    if not options["deskew"] and (options["time_unit"] or options["stamp_marks"]):
        raise BadInputError("--time-unit and --stamp-marks are for de-skewing; give --deskew.")
    return Deskewing(options["deskew"], options["time_unit"], options["stamp_marks"])


def projection_from(options: Mapping[str, Any]) -> "ProjectionOptions":
    from carla_sync.dataset.cameras.projection import ProjectionOptions
    from carla_sync.dataset.formats.extrinsics import read_extrinsics

    extrinsics = [read_extrinsics(path) for path in options["extrinsics"]]
    return ProjectionOptions(
        options["cameras"], extrinsics, options["rectified"], deskewing_from(options)
    )


def _by_topic(option: str, entries: Sequence[str]) -> dict[str, str]:
    found = {}
    for entry in entries:
        topic, _, value = entry.rpartition("=")
        if not topic or not value or topic in found:
            raise BadInputError(
                f"{option} takes TOPIC=VALUE, at most once per topic; got {entry!r}."
            )
        found[topic] = value
    return found


def _as_ns(option: str, text: str, unit_ns: int, *, signed: bool = False) -> int:
    """Converts an option's text to nanoseconds. It uses decimal arithmetic, because a float cannot
    hold a boot clock's offset to the nanosecond."""
    try:
        if (-_MAX_NS if signed else 0) <= (value_ns := Decimal(text) * unit_ns) <= _MAX_NS:
            return round(value_ns)
    except (InvalidOperation, ArithmeticError):
        pass
    raise BadInputError(f"{option} takes a number{'' if signed else ', 0 or more'}; got {text!r}.")
