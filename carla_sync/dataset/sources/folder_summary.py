"""Defines and reads an unpacked folder's tables and its summary.json, which says what the folder
holds and why every other message was left out."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ValidationError

from carla_sync import __version__
from carla_sync.dataset.catalogue import Origin, Role
from carla_sync.dataset.transforms.links import StaticTransform
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.results import Account, Result
from carla_sync.sync.statistics import Gaps

FILE_NAME = "summary.json"
FORMAT_VERSION = 1


class StreamSummary(Account):
    """Describes one stream in summary.json, and counts what became of its messages."""

    kind: Kind
    # Where it is absent, the files tell.
    role: Role | None = None
    topic: str
    type: str
    frame_id: str
    encoding: str
    optional: bool
    time_source: Literal["header", "receive"]
    offset_ns: int
    rewritten_ns: int = 0
    sweep_shift_ns: int
    gaps: Gaps
    looks_rectified: bool | None = None
    baseline_in_frame_m: tuple[float, ...] | None = None
    # A stream that is not a sensor's main one says what it is, and which topics it comes from.
    origin: Origin | None = None
    made_from: tuple[str, ...] = ()
    # This has the frame id of each message that differs from `frame_id`, by frame name.
    other_frame_ids: dict[str, str] = {}


class StoredPoses(Result):
    """Holds a `PoseTrack` as summary.json stores it."""

    parent: str
    child: str
    topic: str
    stamps_ns: list[int]
    xyz_xyzw: list[tuple[float, float, float, float, float, float, float]]
    is_remapped_tf: bool = False


class FolderSummary(Result):
    """Holds the content of an unpacked folder's summary.json."""

    format_version: int = FORMAT_VERSION
    unpacker_version: str = __version__
    bag: str
    reference: str
    threshold_ms: float
    frames: int
    streams: dict[str, StreamSummary]
    not_selected: dict[str, int]
    warnings: list[str]
    notes: list[str]
    # Class names by id, for a simulated recording.
    labels: dict[int, str] | None
    static_transforms: list[StaticTransform]
    poses: list[StoredPoses]

    def json_text(self) -> str:
        """Returns the file's text, with the poses on one line so that the rest is easy to read."""
        document = self.document()
        poses = json.dumps(document.pop("poses"))
        return f'{json.dumps(document, indent=2)[:-2]},\n  "poses": {poses}\n}}\n'


def read_summary(folder: Path) -> FolderSummary:
    path = folder / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) != FORMAT_VERSION:
            raise BadInputError(f"{path} has format version {version}; upgrade carla_sync.")
        return FolderSummary.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = repr(error)
    raise BadInputError(
        f"Cannot read {path} ({cause}); unpack again, or move it away to pair files by name."
    )


def read_table(path: Path) -> dict[str, dict[str, int]]:
    """Reads sync_timestamps.csv, and gives its stamps by stream and then by frame name."""
    stamps_ns: dict[str, dict[str, int]] = defaultdict(dict)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file)
        try:
            for row in rows:
                for prefix in ("reference_", ""):
                    stream = row[f"{prefix}file"].split("/")[1].removesuffix(".csv")
                    stamps_ns[stream][f"{int(row['frame']):06d}"] = int(row[f"{prefix}stamp_ns"])
        except (csv.Error, AttributeError, LookupError, TypeError, ValueError):
            raise BadInputError(
                f"{path}, line {rows.line_num}: this is not a row that unpack wrote, perhaps "
                "because a spreadsheet rounded the stamps; restore the file, or move it away to "
                "pair files by name."
            ) from None
    return dict(stamps_ns)


def read_samples(path: Path) -> dict[str, Array]:
    """Reads an IMU's, a GNSS receiver's or odometry's values, by frame name."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        layout = np.dtype([(name, float) for name in header[2:]])
        return {f"{int(row[0]):06d}": np.array(tuple(map(float, row[2:])), layout) for row in rows}
    except (csv.Error, ValueError) as error:
        raise BadInputError(f"Cannot read {path} ({error}); restore it or move it away.") from None
