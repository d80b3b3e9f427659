"""Exports bird's-eye views: a two-layer LiDAR height histogram, and masks of the map."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.export.exporter import BagExport, ExportSummary
from carla_sync.files.output import write_new
from carla_sync.files.text import csv_cell
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.maps.vector_map import MASK_CLASSES, VectorMap
from carla_sync.runtime import in_order

_MOST_CELLS = 4096
_BELOW_BGR, _ABOVE_BGR = (150, 100, 50), (90, 230, 255)
# In the order in which they are painted.
_MAP_BGR = {
    "drivable_area": (90, 90, 90),
    "walkway": (90, 160, 90),
    "carpark_area": (160, 100, 60),
    "ped_crossing": (230, 230, 230),
    "divider": (0, 220, 255),
    "stop_line": (0, 0, 255),
}


@dataclass(frozen=True)
class BevGrid:
    """Defines the extent and resolution of the bird's-eye grid, and how points fill it."""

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
                f"The grid would be {cells:g} cells wide; choose the range and the pixels per "
                f"metre so that the width is a whole number from 1 to {_MOST_CELLS}."
            )
        if not np.isfinite(self.split_m) or self.max_points < 1:
            raise BadInputError(
                "The height that splits the grid into its lower and upper layers must be finite, "
                "and the number of points that saturates a cell must be 1 or more."
            )

    def histogram(self, xyz_ego: Array) -> Array:
        """Returns the points' density as 2 x N x N float32: first at or below the split height,
        then above it. Columns run forwards and rows to the right, as in models trained on CARLA."""
        cells = round(2 * self.range_m * self.pixels_per_m)
        x, y, z = xyz_ego.T.astype(float)
        column, row = ((along + self.range_m) * self.pixels_per_m for along in (x, -y))
        inside = (column >= 0) & (column < cells) & (row >= 0) & (row < cells)
        layer = z[inside] > self.split_m
        place = (layer * cells + row[inside].astype(int)) * cells + column[inside].astype(int)
        counts = np.bincount(place, minlength=2 * cells * cells).reshape(2, cells, cells)
        return (np.minimum(counts, self.max_points) / self.max_points).astype(np.float32)


def preview(histogram: Array) -> Array:
    """Paints a histogram with forward up: blue below the split height, and yellow above."""
    below, above = np.sqrt(np.rot90(histogram, axes=(1, 2)))[..., None]
    return np.where(above > 0, above * _ABOVE_BGR, below * _BELOW_BGR).astype(np.uint8)


def map_preview(masks: Array) -> Array:
    """Paints the map's classes, seen from above with forward up."""
    by_class = dict(zip(MASK_CLASSES, np.rot90(masks, axes=(1, 2)), strict=True))
    picture = np.zeros((*masks.shape[1:], 3), np.uint8)
    for name, colour in _MAP_BGR.items():
        picture[by_class[name]] = colour
    return picture


class BevExporter:
    """Writes a histogram and a preview for each sweep, with masks if the bag has a map."""

    def __init__(self, folder: Path, grid: BevGrid, deskewing: Deskewing) -> None:
        self._folder, self._grid, self._deskewing = folder, grid, deskewing
        self._index: list[tuple[str, str, int, int | None]] = []
        self._has_masks = False

    def add(self, bag: BagExport) -> int:
        bag.require_lidar()
        frames = bag.frames
        lidar = frames.streams[frames.reference]
        sweeps = SweepReader(frames, lidar, self._deskewing)
        with suppress(BadInputError):  # the failure is reported when its frame is exported
            # Poses serve only to de-skew, and odometry takes time.
            has_point_times = sweeps.load(frames[0].captures[lidar.name]).offsets_s is not None
            if has_point_times and bag.supply_poses(self._deskewing):
                sweeps = SweepReader(frames, lidar, self._deskewing)
        tree = sweeps.tree
        bag.notes += [*sweeps.notes, *sweeps.level()]
        bag.note(
            "grid-frame",
            f"The grid is in the frame {tree.ego}."
            if tree.ego != lidar.frame_id
            else (
                "No transform places the LiDAR on a vehicle, so the grid is in the LiDAR's own "
                "frame, and the height that splits it into its lower and upper layers is measured "
                "from the LiDAR."
            ),
        )
        filled = list(in_order(self._jobs(bag, sweeps)))
        if bag.sweeps[lidar.name].valid_points and not any(filled):
            sentence = f"No point of {lidar} is in the grid; raise the grid's range."
            raise CarlaSyncError(sentence, Option("range_m"))
        return len(filled)

    def finish(self) -> ExportSummary:
        with (self._folder / "index.csv").open("x", encoding="utf-8") as file:
            header = ("name", "bag", "frame", "stamp_ns")
            csv.writer(file, lineterminator="\n").writerows([header, *self._index])
        summary = ExportSummary(format="bev", grid=asdict(self._grid))
        if self._has_masks:
            summary.map_classes = list(MASK_CLASSES)
        return summary

    def _jobs(self, bag: BagExport, sweeps: SweepReader) -> Iterator[Callable[[], bool]]:
        frames, lidar, tree = bag.frames, bag.frames.reference, sweeps.tree
        ego_box, town = frames.ego_box, bag.road_map(tree)
        for index in bag.frame_indices():
            capture = frames[index].captures[lidar]
            messages = {lidar: frames.messages(index)[lidar]}
            with bag.leaving_out_failures(messages, f"Frame {index}"):
                sweep = sweeps.load(capture)
                ego_from_lidar = tree.mount(tree.ego, sweeps.frame_id, sweep.time_ns or 0)
                bag.sweeps[lidar].add(sweep)
                bag.keep(messages)
                name = f"{len(self._index):06d}"
                self._index.append((name, csv_cell(bag.summary.bag), index, capture.stamp_ns))
                xyz_ego = transform_points(ego_from_lidar, sweep.xyz)
                if ego_box:  # the vehicle is no obstacle to itself
                    xyz_ego = xyz_ego[~ego_box.holds(xyz_ego)]
                nearby = town and self._map_around(bag, town, tree, sweep.time_ns or 0)
                yield partial(self._write, name, xyz_ego, nearby)

    def _map_around(
        self, bag: BagExport, town: VectorMap, tree: TransformBuffer, time_ns: int
    ) -> VectorMap | None:
        try:
            world_from_ego = tree.world_from(tree.ego, time_ns)[0]
        except (NoPose, BadInputError):
            problem = Note("no-masks", "Some frames have no pose, and therefore no map masks.")
            bag.problems["", problem.code] = problem
            return None
        self._has_masks = True
        # On a slope, the lines that cross the grid's edge would otherwise stop short of it.
        return town.around(world_from_ego, self._grid.range_m + 1)

    def _write(self, name: str, xyz_ego: Array, nearby: VectorMap | None) -> bool:
        histogram = self._grid.histogram(xyz_ego)
        np.save(file := io.BytesIO(), histogram)
        write_new(self._folder / "bev" / f"{name}.npy", file.getbuffer())
        pictures = {"preview": preview(histogram)}
        if nearby:
            masks = nearby.masks(self._grid.range_m, self._grid.pixels_per_m)
            np.savez_compressed(file := io.BytesIO(), masks=masks)
            write_new(self._folder / "map" / f"{name}.npz", file.getbuffer())
            pictures["map_preview"] = map_preview(masks)
        for folder, picture in pictures.items():
            write_new(self._folder / folder / f"{name}.png", cv2.imencode(".png", picture)[1].data)
        return bool(histogram.any())
