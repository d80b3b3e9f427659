"""The options for choosing, matching and projecting sensors, which all commands share."""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.dataset.cameras.projection import ProjectionOptions
    from carla_sync.dataset.lidars.sweeps import Deskewing
    from carla_sync.dataset.matching_options import Matching

# Stamps plus an offset must stay within 64 bits.
_MAX_NS = 4_500_000_000 * 10**9

Command = TypeVar("Command", bound=Callable[..., None])


class Number(click.FloatRange):
    """A number within bounds. click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def count(least: int) -> click.IntRange:
    """A whole number, and none so large that NumPy could not hold it."""
    return click.IntRange(least, 10**9)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


matching_options = _together(
    click.option("--reference", metavar="TOPIC", help="Sets the frames.  [default: the LiDAR]"),
    click.option(
        "--topic",
        "topics",
        multiple=True,
        metavar="TOPIC",
        help="Image, cloud, IMU, GNSS or odometry.  [default: each sensor that is used]",
    ),
    click.option("--optional", multiple=True, metavar="TOPIC", help="A frame may lack this topic."),
    click.option(
        "--threshold-ms", metavar="N", help="The largest gap that matches.  [default: 50]"
    ),
    click.option(
        "--offset",
        "offsets",
        multiple=True,
        metavar="TOPIC=SECONDS",
        help="Added to the topic's stamps for matching. 0 turns its clock check off.",
    ),
    click.option(
        "--receive-time", multiple=True, metavar="TOPIC", help="Use receive time, not its stamps."
    ),
    click.option(
        "--sweep-instant",
        type=click.Choice(["start", "middle", "end"]),
        help="Match clouds on this instant, from their point times.  [default: the stamp]",
    ),
    click.option(
        "--keep-partial-sweeps", is_flag=True, help="Do not join clouds that are parts of a turn."
    ),
    click.option("--start", metavar="S", default="0", help="Seconds from the reference's start."),
    click.option("--end", metavar="S", help="Seconds from the reference's start, not included."),
    click.option("--every", type=count(1), default=1, metavar="N", help="Each N-th frame."),
    click.option(
        "--encoding",
        "encodings",
        multiple=True,
        metavar="TOPIC=NAME",
        help="In place of the encoding that the images declare.",
    ),
    click.option("--base-frame", metavar="FRAME", help="The vehicle.  [default: worked out]"),
    click.option("--world-frame", metavar="FRAME", help="What it moves in.  [default: worked out]"),
    click.option(
        "--poses",
        metavar="TOPIC",
        help="The topic of the vehicle's poses, or `none`.  [default: worked out]",
    ),
    click.option(
        "--lidar-up",
        type=click.Choice(["x", "-x", "y", "-y", "z", "-z"]),
        help="The LiDAR's axis that points most nearly up.  [default: worked out]",
    ),
    click.option(
        "--camera-axes",
        type=click.Choice(["optical", "body"]),
        help="Whether the images' frames have z or x forward.  [default: worked out]",
    ),
    click.option(
        "--trust",
        multiple=True,
        metavar="CODE",
        help="Skip the check with this code, and take the data as recorded.",
    ),
)
point_time_options = _together(
    click.option(
        "--time-unit",
        type=click.Choice(["seconds", "milliseconds", "microseconds", "nanoseconds"]),
        help="Of the point times.  [default: worked out]",
    ),
    click.option(
        "--stamp-marks",
        type=click.Choice(["start", "middle", "end"]),
        help="The instant of the sweep that a cloud's stamp gives.  [default: worked out]",
    ),
)
# How a camera's model and a LiDAR's sweeps are read.
sensor_model_options = _together(
    click.option(
        "--rectified/--not-rectified",
        default=None,
        help="Project with P, or with K and D.  [default: worked out]",
    ),
    click.option("--deskew/--no-deskew", default=True, help="By point times.  [default: on]"),
    point_time_options,
)
projection_options = _together(
    click.option("--camera", "cameras", multiple=True, metavar="NAME", help="Its id or topic."),
    click.option(
        "--extrinsics",
        multiple=True,
        type=Path,
        metavar="FILE",
        help="In place of the recorded mount of the camera that it names.",
    ),
    sensor_model_options,
)


def matching_from(options: Mapping[str, Any]) -> "Matching":
    from carla_sync.dataset.formats.extrinsics import read_time_offsets
    from carla_sync.dataset.matching_options import Matching

    time_offsets = read_time_offsets(options.get("extrinsics", ()), options.get("cameras", ()))
    if initial := options.get("initial"):  # it is for the sensor that is being calibrated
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
            raise BadInputError(f"{option} takes TOPIC=VALUE, once for a topic; got {entry!r}.")
        found[topic] = value
    return found


def _as_ns(option: str, text: str, unit_ns: int, *, signed: bool = False) -> int:
    """By decimal arithmetic, since a float cannot hold a boot clock's offset to the nanosecond."""
    try:
        if (-_MAX_NS if signed else 0) <= (value_ns := Decimal(text) * unit_ns) <= _MAX_NS:
            return round(value_ns)
    except (InvalidOperation, ArithmeticError):
        pass
    raise BadInputError(f"{option} takes a number{'' if signed else ', 0 or more'}; got {text!r}.")
