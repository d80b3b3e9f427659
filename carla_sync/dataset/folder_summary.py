"""summary.json: what an unpacked folder holds, and where every other message went."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carla_sync import __version__
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.frames import Stream
from carla_sync.dataset.matching import Fate
from carla_sync.dataset.transform_buffer import Link, PoseTrack
from carla_sync.errors import BadInputError
from carla_sync.files.output import replace_text
from carla_sync.messages.kinds import Kind
from carla_sync.sync.statistics import gap_summary_ms

FILE_NAME = "summary.json"
FORMAT_VERSION = 1
# A sweep reaches this far from its stamp, and de-skewing needs the poses there.
_SWEEP_NS = 100_000_000

Summary = dict[str, Any]


class Described(NamedTuple):
    streams: dict[str, Stream]
    static_transforms: list[Link]
    poses: list[PoseTrack]


def summarise(
    frames: BagFrames, count: int, gaps_ns: dict[str, list[int]], warnings: list[str]
) -> Summary:
    bag, accounts = frames.bag, frames.alignment.accounts()
    streams = {}
    for name, stream in frames.streams.items():
        track = frames.tracks[name]
        streams[name] = {
            "kind": stream.kind.value,
            "topic": stream.topic,
            "type": stream.type,
            "frame_id": stream.frame_id,
            "encoding": stream.encoding,
            "optional": stream.optional,
            "time_source": "receive" if track.choice.on_receive_time else "header",
            "offset_ns": stream.offset_ns,
            "sweep_shift_ns": track.sweep_shift_ns,
            **accounts[stream.topic],
            "gaps": gap_summary_ms(gaps_ns[name]),
        }
    return {
        "format_version": FORMAT_VERSION,
        "unpacker_version": __version__,
        "bag": bag.path.resolve().name,
        "reference": frames.reference,
        "threshold_ms": frames.alignment.threshold_ns / 1e6,
        "frames": count,
        "streams": streams,
        "not_selected": {name: len(t) for name, t in bag.topics.items() if name not in accounts},
        "warnings": warnings,
        "notes": frames.notes,
        "labels": bag.sidecar.get("labels") if bag.sidecar else None,
        "static_transforms": [asdict(link) for link in frames.static_transforms],
        "poses": _poses(frames),
    }


def write_summary(folder: Path, summary: Summary) -> None:
    """The poses go on one line, so that the rest stays easy to read."""
    head = json.dumps({key: value for key, value in summary.items() if key != "poses"}, indent=2)
    replace_text(
        folder / FILE_NAME, f'{head[:-2]},\n  "poses": {json.dumps(summary["poses"])}\n}}\n'
    )


def read_summary(folder: Path) -> Described:
    path = folder / FILE_NAME
    try:
        summary = json.loads(path.read_bytes())
        if (version := summary["format_version"]) != FORMAT_VERSION:
            raise BadInputError(f"{path} has format version {version}; upgrade carla_sync.")
        return Described(
            {name: _stream(name, entry) for name, entry in summary["streams"].items()},
            [
                Link(link["parent"], link["child"], tuple(link["xyz"]), tuple(link["xyzw"]))
                for link in summary["static_transforms"]
            ],
            [
                PoseTrack(
                    *(track["parent"], track["child"], track["topic"]),
                    np.array(track["stamps_ns"], np.int64),
                    np.array(track["xyz_xyzw"], float).reshape(-1, 7),
                )
                for track in summary["poses"]
            ],
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInputError(
            f"Cannot read {path} ({error!r}); unpack again, or delete it to pair files by name."
        ) from None


def _stream(name: str, entry: dict[str, Any]) -> Stream:
    keys = ("topic", "type", "frame_id", "encoding", "offset_ns", "optional")
    return Stream(name, Kind(entry["kind"]), **{key: entry[key] for key in keys})


def _poses(frames: BagFrames) -> list[dict[str, Any]]:
    wanted = []
    for name, track in frames.tracks.items():
        exported_ns = track.stamps_ns[track.fates == Fate.EXPORTED]
        wanted += [exported_ns, exported_ns + frames.streams[name].offset_ns]
        if frames.streams[name].kind is Kind.CLOUD:
            wanted += [wanted[-1] - _SWEEP_NS, wanted[-1] + _SWEEP_NS]
    wanted_ns = np.unique(np.concatenate(wanted))
    return [
        asdict(near) | {"stamps_ns": near.stamps_ns.tolist(), "xyz_xyzw": near.xyz_xyzw.tolist()}
        for near in (track.around(wanted_ns) for track in frames.poses)
    ]
