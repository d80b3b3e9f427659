"""Turns a rendered pinhole view into what a camera with lens distortion records."""

from functools import cached_property

import cv2
import numpy as np

from carla_sync.geometry.camera_model import CameraModel, Pinhole
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.protocol import DEPTH_FAR_M

# Undoing a lens is iterative, so it is done on a grid of this many lines and interpolated.
_GRID_LINES = 129
# This is a relative error of inverse depth, just above what CARLA's steps of 0.06 mm leave on a
# plane half a metre away.
_PLANE_TOLERANCE = 2e-4

Window = tuple[slice, slice]


class Distorter:
    """Warps the colour, label and depth images of a rendered pinhole view through a lens model."""

    def __init__(self, lens: CameraModel, rendered: Pinhole) -> None:
        self._lens, self._rendered = lens, rendered

    def colours(self, image: Array) -> Array:
        return cv2.remap(image, *self._sources, cv2.INTER_LINEAR)

    def labels(self, image: Array, /) -> Array:
        """Warps an image of ids by nearest neighbour, since ids cannot be blended."""
        return cv2.remap(image, self._nearest, None, cv2.INTER_NEAREST)

    def depth(self, metres: Array) -> Array:
        """Warps a depth image. Inverse depth is linear across a plane, so there it is interpolated
        exactly. At an object's edge the nearest pixel is used, as for label images, so that no
        depth lies between two surfaces."""
        inverse = 1 / np.maximum(metres, np.float32(1e-3))
        is_plane = abs(cv2.blur(inverse, (3, 3)) - inverse) < _PLANE_TOLERANCE * inverse
        is_plane &= metres < 0.999 * DEPTH_FAR_M
        on_plane = self.labels(is_plane.view(np.uint8)).view(bool)
        return np.where(on_plane, 1 / self.colours(inverse), self.labels(metres))

    def masks(self, window: Window, *masks: Array) -> tuple[Window, list[Array]]:
        """Warps masks that cover only a window of the rendered view, by nearest neighbour. Returns
        their window in the distorted image too."""
        rows, columns = (
            _span((most >= within.start) & (least < within.stop))
            for (least, most), within in zip(self._source_bounds, window, strict=True)
        )
        sources = self._nearest[rows, columns]
        u, v = sources[..., 0] - window[1].start, sources[..., 1] - window[0].start
        inside = (v >= 0) & (v < masks[0].shape[0]) & (u >= 0) & (u < masks[0].shape[1])
        return (rows, columns), [inside & mask[v * inside, u * inside] for mask in masks]

    @cached_property
    def _sources(self) -> tuple[Array, Array]:
        """Returns the column and the row of the rendered view that each distorted pixel shows."""
        # It is slow to import, and few rigs have a camera with distortion.
        from scipy.interpolate import RectBivariateSpline

        sizes = (self._lens.height, self._lens.width)
        rows, columns = (np.linspace(-0.5, size - 0.5, _GRID_LINES) for size in sizes)
        grid = np.stack(np.meshgrid(columns, rows), axis=-1)
        found = self._rendered.project(self._lens.rays(grid.reshape(-1, 2))).reshape(grid.shape)
        u, v = (
            RectBivariateSpline(rows, columns, found[..., axis])(*map(np.arange, sizes))
            for axis in (0, 1)
        )
        return u.astype(np.float32), v.astype(np.float32)

    @cached_property
    def _nearest(self) -> Array:
        return np.rint(np.dstack(self._sources)).astype(np.int16)

    @cached_property
    def _source_bounds(self) -> list[tuple[Array, Array]]:
        """Returns the lowest and highest rendered row that each distorted row shows, and the same
        for columns."""
        v, u = self._nearest[..., 1], self._nearest[..., 0].T
        return [(lines.min(axis=1), lines.max(axis=1)) for lines in (v, u)]


def _span(chosen: Array) -> slice:
    found = np.flatnonzero(chosen)
    return slice(found[0], found[-1] + 1) if len(found) else slice(0, 0)
