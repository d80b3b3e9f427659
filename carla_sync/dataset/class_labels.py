"""Converts labels to class ids, including the palette colours and raw CARLA tags that ros-bridge's
topics carry."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.streams import Stream
from carla_sync.geometry.transforms import Array
from carla_sync.recording.sidecar import Sidecar
from carla_sync.rig.labels import UNLABELLED, label_table, tag_colours, tag_names
from carla_sync.rig.releases import RELEASES

OBJECT_FIELDS = ("object_id", "ObjIdx")
_OLDEST, _NEWEST = min(RELEASES), max(RELEASES)
_GROUND = ("Roads", "RoadLines", "Sidewalks", "Ground", "Terrain")


class ClassLabels:
    """Converts CARLA's colours and tags to class ids. The ids are those of the recording's rig, or
    Cityscapes' training ids if there is none."""

    def __init__(self, sidecar: Sidecar | None) -> None:
        self._rows = sidecar.label_table if sidecar else []
        usual = label_table("cityscapes", _NEWEST)
        self.names: Mapping[int, str] = sidecar.labels if sidecar and self._rows else usual.names
        # This maps the name of each CARLA tag to its class id.
        self.ids = {row.name: row.class_id for row in self._rows} or dict(
            zip(tag_names(_NEWEST), usual.class_by_tag, strict=False)
        )

    def of_image(self, pixels: Array) -> Array:
        """Converts an image in CARLA's palette to class ids, and returns any other unchanged."""
        return pixels if (ids := self.of_palette(pixels)) is None else ids

    def of_palette(self, pixels: Array) -> Array | None:
        """Converts a BGR(A) image in CARLA's palette to class ids. Any other image gives None."""
        if pixels.ndim != 3 or pixels.shape[2] < 3 or pixels.dtype != np.uint8:
            return None
        colours, ids = self._palette
        packed = pixels[..., :3].astype(np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)
        rows = np.searchsorted(colours, packed).clip(max=len(colours) - 1)
        # Class ids that were saved as colour are grey, and black is one of them.
        is_palette = (colours[rows] == packed).all() and (packed.any() or bool(self._rows))
        return ids[rows] if is_palette else None

    def tag_names_in(self, sweep: Sweep, tags: Array) -> tuple[str, ...]:
        """Returns the class names of a semantic LiDAR's tags, indexed by tag. CARLA renumbered its
        tags in 0.9.14, so if the bag has no metadata.json, the numbering is chosen that labels most
        of the lowest points as ground."""
        if self._rows:
            return tuple(row.name for row in self._rows)
        heights_m = sweep.xyz[:, 2]
        lowest = tags[heights_m <= np.quantile(heights_m, 0.25)] if len(tags) else tags
        return max(
            map(tag_names, (_NEWEST, _OLDEST)),
            key=lambda names: np.isin(lowest, [names.index(tag) for tag in _GROUND]).sum(),
        )

    @cached_property
    def _palette(self) -> tuple[Array, Array]:
        """Returns the palette's colours as sorted integers, and the class id of each. A colour has
        the same meaning in every CARLA release."""
        by_colour = {
            red << 16 | green << 8 | blue: self.ids.get(name, UNLABELLED)
            for release in (_OLDEST, _NEWEST)
            for name, (red, green, blue) in zip(
                tag_names(release), tag_colours(release), strict=True
            )
        }
        colours, ids = np.array(sorted(by_colour.items())).T
        return colours, ids.astype(np.uint8)


def class_names_of(frames: AlignedFrames, camera: Stream) -> dict[int, str]:
    """Returns the class name of each id that `ClassLabels.of_image` gives for a camera, if they are
    known."""
    labels = ClassLabels(frames.sidecar)
    if frames.sidecar and frames.sidecar.labels:
        return frames.sidecar.labels
    is_palette = labels.of_palette(frames.capture(camera.name, 0).load()) is not None
    return dict(labels.names) if is_palette else {}
