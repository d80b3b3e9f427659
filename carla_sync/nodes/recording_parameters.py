"""The parameters that the sync node and the recorder share."""

import re
from decimal import Decimal
from typing import NamedTuple, cast, get_args

from carla_sync.errors import BadInputError
from carla_sync.nodes.base import BaseNode
from carla_sync.recording.plan import LiveRequest, RunPlan, StoragePlan
from carla_sync.recording.sidecar import Compression

_OFFSET = re.compile(r"(.+)=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)")
# Stamps plus an offset must stay within 64 bits.
_MOST_OFFSET_S = 4_500_000_000
# In a simulated run, the rig has these.
_OF_THE_RIG = ("threshold_ms", "compression", "split_size_mb", "split_duration_s")


class RecordingParameters(NamedTuple):
    is_live: bool
    request: LiveRequest
    storage: StoragePlan
    # Those of the rig's settings that the user gave to this node.
    given: list[str]

    def require_agreement(self, plan: RunPlan) -> None:
        own = self.request.threshold_ns, *_settings(self.storage)
        planned = plan.sync.threshold_ns, *_settings(plan.storage)
        for name, one, other in zip(_OF_THE_RIG, own, planned, strict=True):
            if name in self.given and one != other:
                raise BadInputError(
                    f"In a simulated run the bridge decides {name}; set it there, or in the rig."
                )


def declare_parameters(node: BaseNode) -> RecordingParameters:
    given = list(filter(node.given, _OF_THE_RIG))
    references = node.declare_names("reference", "The sensor that sets the frames.")
    if len(references) > 1:
        raise BadInputError(f"There can be only one reference, not {', '.join(references)}.")
    threshold_ms = node.declare("threshold_ms", 50.0, "The largest gap that still matches.")
    request = LiveRequest(
        topics=node.declare_names("topics", "Topics or sensors. By default every sensor."),
        reference=references[0] if references else None,
        optional=node.declare_names("optional", "Topics that a frame may lack."),
        extra=_pattern(node.declare("extra", "", "A regular expression of topics to store only.")),
        offsets_ns=dict(
            map(_offset, node.declare_names("offsets", "TOPIC=SECONDS, added for matching."))
        ),
        threshold_ns=round(threshold_ms * 1e6),
    )
    compression = node.declare("compression", "zstd", "Of the bag.", choices=get_args(Compression))
    split_mb = node.declare("split_size_mb", 0.0, "Start a new file at this size. 0 is never.")
    split_s = node.declare("split_duration_s", 0.0, "Start a new file after this long. 0 is never.")
    storage = StoragePlan(
        compression=cast(Compression, compression),
        split_bytes=round(split_mb * 1e6) or None,
        split_ns=round(split_s * 1e9) or None,
    )
    is_live = node.declare("live", False, "Follow the topics of others, and not the bridge.")
    return RecordingParameters(is_live, request, storage, given)


def _settings(storage: StoragePlan) -> tuple[str, int | None, int | None]:
    return storage.compression, storage.split_bytes, storage.split_ns


def _pattern(text: str) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except re.error as error:
        raise BadInputError(
            f"Bad extra {text!r} ({error}); give a regular expression, such as '^/can/|^/vehicle/'."
        ) from None


def _offset(entry: str) -> tuple[str, int]:
    """By decimal arithmetic, since a float cannot hold a boot clock's offset to the nanosecond."""
    found = _OFFSET.fullmatch(entry)
    if not found or abs(Decimal(found[2])) > _MOST_OFFSET_S:
        raise BadInputError(f"Bad offsets {entry!r}; give TOPIC=SECONDS, such as /points=-0.05.")
    return found[1], round(Decimal(found[2]) * 10**9)
