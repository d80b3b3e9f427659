"""Declares typed ROS parameters, including those that the sync node and the recorder share."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar, cast, get_args

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node

from carla_sync.errors import BadInputError
from carla_sync.files.ros_parameters import BOOLEANS
from carla_sync.recording.plan import LiveRequest, RunPlan, StoragePlan
from carla_sync.recording.sidecar import Compression

_OFFSET = re.compile(r"(.+)=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)")
# Stamps plus an offset must stay within 64 bits.
_MOST_OFFSET_S = 4_500_000_000
_DECIDED_BY_THE_RIG = ("threshold_ms", "compression", "split_size_mb", "split_duration_s")

Value = TypeVar("Value", bool, int, float, str)


class NodeWithParameters(Node):
    def given(self, name: str) -> str:
        """Returns what the user set for a parameter that is not declared yet, or empty text."""
        value = self.declare_parameter(name, "", ParameterDescriptor(dynamic_typing=True)).value
        self.undeclare_parameter(name)
        return str(value)

    def declare(
        self, name: str, default: Value, description: str, *, choices: Sequence[str] = ()
    ) -> Value:
        """Declares a read-only parameter of its default's type. It may be given as another type,
        since `duration:=5` and `duration:=5.0` differ only to ROS. A number is never negative."""
        text = self.given(name)
        value = _parse(name, text, type(default)) if text else default
        if text and choices and value not in choices:
            raise BadInputError(f"Bad {name} {text!r}; use {' or '.join(choices)}.")
        self.declare_as(name, value, description, additional_constraints=" or ".join(choices))
        return value

    def declare_names(self, name: str, description: str) -> list[str]:
        """Declares a list of names, which may be given as an array or as comma-separated text."""
        names = re.findall(r"[^\s,\[\]'\"]+", self.given(name))
        self.declare_as(name, names or [""], description)  # an empty array has no type
        return names

    def declare_as(self, name: str, value: Any, description: str, **descriptor: Any) -> None:
        """Declares a parameter with a value that the caller has worked out from `given`."""
        fields = {"description": description, "read_only": True} | descriptor
        self.declare_parameter(name, value, ParameterDescriptor(**fields), ignore_override=True)


class RecordingParameters(NamedTuple):
    request: LiveRequest
    storage: StoragePlan
    # The values that the user gave for settings which, in a simulated run, the rig decides.
    given: dict[str, Any]

    def require_agreement(self, plan: RunPlan) -> None:
        """Raises BadInputError if a parameter contradicts the simulated run's own settings, since
        the run would silently ignore it."""
        if names := self.request.names:
            raise BadInputError(
                f"In a simulated run the rig decides which sensors are synchronised, so "
                f"{names[0]} cannot be named in topics, reference, optional or offsets; use the "
                "rig's sync section."
            )
        planned = _rig_settings(plan.sync.threshold_ns, plan.storage)
        for name, value in self.given.items():
            if value != planned[name]:
                raise BadInputError(
                    f"In a simulated run, carla_sync's bridge node decides {name}; pass {name}:= "
                    f"to that node too, or set {name} in the rig file."
                )


def declare_recording_parameters(node: NodeWithParameters) -> RecordingParameters:
    is_given = list(filter(node.given, _DECIDED_BY_THE_RIG))
    references = node.declare_names("reference", "The sensor that others are synchronised to.")
    if len(references) > 1:
        raise BadInputError(f"There can be only one reference, not {', '.join(references)}.")
    threshold_ms = node.declare(
        "threshold_ms", 50.0, "Largest timestamp difference within a synchronised frame, in ms."
    )
    request = LiveRequest(
        topics=node.declare_names("topics", "Topics or sensors to synchronise. By default all."),
        reference=references[0] if references else None,
        optional=node.declare_names("optional", "Topics that a synchronised frame may lack."),
        extra=_pattern(
            node.declare(
                "extra", "", "A regular expression of topics to record without synchronising them."
            )
        ),
        offsets_ns=dict(
            map(
                _offset,
                node.declare_names(
                    "offsets", "TOPIC=SECONDS to add to stamps before synchronising."
                ),
            )
        ),
        threshold_ns=round(threshold_ms * 1e6),
    )
    # A driver cannot wait, and compressing would not keep up where `ros2 bag record` does.
    compression = node.declare(
        "compression",
        "none",
        "How the bag is compressed, outside a simulated run.",
        choices=get_args(Compression),
    )
    split_mb = node.declare(
        "split_size_mb", 0.0, "Size in MB at which a new bag file starts. 0 is never."
    )
    split_s = node.declare(
        "split_duration_s", 0.0, "Seconds after which a new bag file starts. 0 is never."
    )
    storage = StoragePlan(
        compression=cast(Compression, compression),
        split_bytes=round(split_mb * 1e6) or None,
        split_ns=round(split_s * 1e9) or None,
    )
    values = _rig_settings(request.threshold_ns, storage)
    return RecordingParameters(request, storage, {name: values[name] for name in is_given})


def _rig_settings(threshold_ns: int, storage: StoragePlan) -> dict[str, Any]:
    values = threshold_ns, storage.compression, storage.split_bytes, storage.split_ns
    return dict(zip(_DECIDED_BY_THE_RIG, values, strict=True))


def _parse(name: str, text: str, kind: type[Value]) -> Value:
    if kind is str:
        return kind(text)
    if kind is bool:
        if text.lower() not in BOOLEANS:
            raise BadInputError(f"Bad {name} {text!r}; use true or false.")
        return kind(BOOLEANS[text.lower()])
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < (2**63 if kind is int else math.inf) or kind(number) != number:
        wanted = "whole number" if kind is int else "number"
        raise BadInputError(f"Bad {name} {text!r}; give a {wanted} of at least 0, with no unit.")
    return kind(number)


def _pattern(text: str) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except re.error as error:
        raise BadInputError(
            f"Bad extra {text!r} ({error}); give a regular expression, such as '^/can/|^/vehicle/'."
        ) from None


def _offset(entry: str) -> tuple[str, int]:
    """Parses TOPIC=SECONDS into a topic and nanoseconds. It uses Decimal, since a float cannot hold
    a boot clock's offset to the nanosecond."""
    found = _OFFSET.fullmatch(entry)
    if not found or abs(Decimal(found[2])) > _MOST_OFFSET_S:
        raise BadInputError(f"Bad offsets {entry!r}; give TOPIC=SECONDS, such as /points=-0.05.")
    return found[1], round(Decimal(found[2]) * 10**9)
