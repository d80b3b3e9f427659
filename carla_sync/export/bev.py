"""The two-layer height histogram that end-to-end driving models take."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.sweeps import Deskewing, load_sweep
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.export.ledger import EXPORTED, Ledger
from carla_sync.files.output import write_new
from carla_sync.files.text import csv_cell
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.process import Progress, in_order

_MOST_CELLS = 4096
_BELOW_BGR, _ABOVE_BGR = (150, 100, 50), (90, 230, 255)


@dataclass(frozen=True)
class Grid:
    range_m: float = 32.0
    pixels_per_m: float = 4.0
    split_m: float = 0.2
    # A cell with this many points or more has the value 1.
    max_points: int = 5

    def __post_init__(self) -> None:
        cells = 2 * self.range_m * self.pixels_per_m
        if not (
            self.range_m > 0 and 1 <= cells <= _MOST_CELLS and abs(cells - round(cells)) < 1e-6
        ):
            raise BadInputError(
                f"The grid would be {cells:g} cells wide; choose a range and pixels a metre that "
                f"give a whole number from 1 to {_MOST_CELLS}."
            )
        if not np.isfinite(self.split_m) or self.max_points < 1:
            raise BadInputError("Give the split as a height, and a cell's points as 1 or more.")

    def histogram(self, xyz_ego: Array) -> Array:
        """2 x N x N float32: at or below the split, then above. Columns run forwards and rows to
        the right, as in models trained on CARLA."""
        cells = round(2 * self.range_m * self.pixels_per_m)
        x, y, z = xyz_ego.T.astype(float)
        column, row = ((along + self.range_m) * self.pixels_per_m for along in (x, -y))
        inside = (column >= 0) & (column < cells) & (row >= 0) & (row < cells)
        layer = z[inside] > self.split_m
        place = (layer * cells + row[inside].astype(int)) * cells + column[inside].astype(int)
        counts = np.bincount(place, minlength=2 * cells * cells).reshape(2, cells, cells)
        return (np.minimum(counts, self.max_points) / self.max_points).astype(np.float32)


def preview(histogram: Array) -> Array:
    """Seen from above with forward up: blue below the split, yellow above."""
    below, above = np.sqrt(np.rot90(histogram, axes=(1, 2)))[..., None]
    return np.where(above > 0, above * _ABOVE_BGR, below * _BELOW_BGR).astype(np.uint8)


class BevExporter:
    def __init__(self, folder: Path, grid: Grid, deskewing: Deskewing) -> None:
        self._folder, self._grid, self._deskewing = folder, grid, deskewing
        self._index = io.StringIO()
        self._rows = csv.writer(self._index, lineterminator="\n")
        self._rows.writerow(("name", "bag", "frame", "stamp_ns"))
        self._count = 0

    def add(self, frames: BagFrames, ledger: Ledger, on_progress: Progress) -> int:
        lidar = frames.streams[frames.reference]
        tree = TransformBuffer(frames.static_transforms, frames.poses, lidar.frame_id)
        ledger.notes.append(
            f"The grid is in the frame {tree.ego}."
            if tree.ego != lidar.frame_id
            else "No transform places the LiDAR on a vehicle, so the grid is in the LiDAR's own "
            "frame, and the split counts from its height."
        )
        filled = list(in_order(self._jobs(frames, tree, ledger, on_progress)))
        if ledger.sweeps[lidar.name].valid_points and not any(filled):
            raise CarlaSyncError(f"No point of {lidar.topic} is in the grid; raise --bev-range.")
        return len(filled)

    def finish(self) -> dict[str, Any]:
        write_new(self._folder / "index.csv", self._index.getvalue().encode())
        return {"format": "bev", "grid": asdict(self._grid)}

    def _jobs(
        self, frames: BagFrames, tree: TransformBuffer, ledger: Ledger, on_progress: Progress
    ) -> Iterator[Callable[[], bool]]:
        stream, bag = frames.reference, csv_cell(frames.bag.path.resolve().name)
        for index, frame in enumerate(frames):
            on_progress(index / len(frames))
            capture, number = frame.captures[stream], frames.messages(index)[stream]
            try:
                sweep = load_sweep(capture, tree, self._deskewing)
                ego_from_lidar = tree.mount(tree.ego, capture.frame_id, sweep.time_ns or 0)
            except BadInputError as error:
                ledger.mark(stream, number, "unusable", error)
                continue
            except NoPose as error:
                ledger.mark(stream, number, "no_pose", f"A cloud has no mount, as {error}.")
                continue
            ledger.sweeps[stream].add(sweep)
            ledger.mark(stream, number, EXPORTED)
            name = f"{self._count:06d}"
            self._count += 1
            self._rows.writerow((name, bag, index, capture.stamp_ns))
            yield partial(self._write, name, transform_points(ego_from_lidar, sweep.xyz))

    def _write(self, name: str, xyz_ego: Array) -> bool:
        histogram = self._grid.histogram(xyz_ego)
        np.save(file := io.BytesIO(), histogram)
        write_new(self._folder / "bev" / f"{name}.npy", file.getbuffer())
        picture = cv2.imencode(".png", preview(histogram))[1]
        write_new(self._folder / "preview" / f"{name}.png", picture.data)
        return bool(histogram.any())
