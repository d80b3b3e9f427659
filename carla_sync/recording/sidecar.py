"""metadata.json: what was recorded, how it ended, and where every message went."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.files.output import replace_text
from carla_sync.recording.rosbag2_metadata import FileFacts

FILE_NAME = "metadata.json"
FORMAT_VERSION = 1

# Why a message is not in the bag, beside the reasons that the bridge gives.
NOT_IN_A_FRAME = "not_in_a_complete_frame"
ENDED_EARLY = "run_ended_early"
NOT_STORED = "not_stored"
CUT_OFF = "cut_off"

Sidecar = dict[str, Any]


def write_sidecar(folder: Path, sidecar: Sidecar) -> None:
    replace_text(folder / FILE_NAME, json.dumps(sidecar, indent=2, allow_nan=False) + "\n")


def read_sidecar(folder: Path) -> Sidecar:
    path = folder / FILE_NAME
    try:
        sidecar = json.loads(path.read_bytes())
        version = sidecar["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInputError(
            f"{path} is not a carla_sync sidecar that can be read ({error})."
        ) from None
    if version != FORMAT_VERSION:
        raise BadInputError(f"{path} has format version {version}; upgrade carla_sync to read it.")
    return dict(sidecar)


def duration_s(sidecar: Sidecar, files: Sequence[FileFacts]) -> float:
    """For a run that could not report its own: from the tick before the first to the last."""
    filled = [file for file in files if file.counts.total()]
    if not filled:
        return 0.0
    span_ns = max(file.end_ns for file in filled) - min(file.start_ns for file in filled)
    first_tick_s = 1 / sidecar["rig"]["scenario"]["tick_hz"] if "rig" in sidecar else 0
    return round(span_ns / 1e9 + first_tick_s, 6)


def account(
    type_name: str, expected: int, written: int, left_out: Mapping[str, int], rest: str
) -> dict[str, Any]:
    """One topic's entry, in which expected = written + left out. `rest` is the reason for
    whatever `left_out` does not explain."""
    reasons = dict(left_out)
    reasons[rest] = reasons.get(rest, 0) + max(expected - written - sum(reasons.values()), 0)
    return {
        "type": type_name,
        "expected": written + sum(reasons.values()),
        "written": written,
        "left_out": {reason: count for reason, count in reasons.items() if count},
    }
