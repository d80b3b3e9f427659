"""An export from start to end: it is there whole, or not at all."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from carla_sync import __version__
from carla_sync.bags.bag import Bag
from carla_sync.bags.bag_files import list_parts
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.folder_frames import is_unpacked_folder
from carla_sync.dataset.selection import Matching
from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.export.ledger import Ledger
from carla_sync.files.output import write_new, writing
from carla_sync.messages.kinds import Kind
from carla_sync.process import Progress

FILE_NAME = "export.json"
FORMAT_VERSION = 1


class Exporter(Protocol):
    def add(self, frames: BagFrames, ledger: Ledger, on_progress: Progress) -> int:
        """Writes one bag, and returns how many samples it gave."""

    def finish(self) -> dict[str, Any]:
        """Writes what spans the bags, and returns figures for export.json."""


def export(
    bags: Sequence[Path],
    folder: Path,
    matching: Matching,
    make_exporter: Callable[[Path], Exporter],
    on_progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """`folder` must be new or empty. Returns the content of export.json."""
    _check_paths(bags)
    is_new, draft = not folder.exists(), folder / ".draft"
    with writing(folder, Option("start_ns"), Option("end_ns")):
        draft.mkdir(parents=True)
        try:
            exporter, entries = make_exporter(draft), []
            for done, path in enumerate(bags):

                def show(share: float, done: int = done) -> None:
                    on_progress((done + share) / len(bags))

                entries.append(_add(exporter, path, matching, show))
            report = {"format_version": FORMAT_VERSION, "exporter_version": __version__}
            report |= {**exporter.finish(), "bags": entries}
            write_new(draft / FILE_NAME, json.dumps(report, indent=2).encode())
            for written in list(draft.iterdir()):
                written.rename(folder / written.name)
        finally:
            shutil.rmtree(draft)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
    return report


def held_out(count: int, share: float) -> int:
    """How many of the last scenes or frames are for validation. Neighbours look alike, so a
    random choice would leak. Training keeps at least one."""
    return min(max(round(count * share), share > 0), count - 1)


def _check_paths(bags: Sequence[Path]) -> None:
    seen = set()
    for path in bags:
        if is_unpacked_folder(path):
            raise BadInputError(f"{path} is an unpacked folder; export the bag that it came from.")
        list_parts(path)
        if path.resolve() in seen:
            raise BadInputError(f"{path} is given twice; name each bag once.")
        seen.add(path.resolve())


def _add(exporter: Exporter, path: Path, matching: Matching, show: Progress) -> dict[str, Any]:
    with Bag(path) as bag:
        try:
            frames = BagFrames(bag, matching)
            if (reference := frames.streams[frames.reference]).kind is not Kind.CLOUD:
                raise BadInputError(
                    f"The frames follow {reference.topic}, which is not a point cloud; use a bag "
                    "with a LiDAR, and name it with --reference."
                )
            ledger = Ledger(frames)
            samples = exporter.add(frames, ledger, show)
            ledger.sweeps[reference.name].require_points(reference.topic)
        except CarlaSyncError as error:
            if str(path) in str(error):
                raise
            raise type(error)(f"{path}: {error}") from None
        if not samples:
            raise CarlaSyncError(f"{path} gave no sample. {' '.join(ledger.problems.values())}")
        return {"bag": path.resolve().name, "samples": samples, **ledger.figures()}
