"""Drivers count intensity to 1, to 255 or beyond, and each dataset expects one range."""

import numpy as np

from carla_sync.dataset.sweeps import INTENSITY_FIELDS, Sweep
from carla_sync.errors import Note
from carla_sync.geometry.transforms import Array

# No driver counts this far, and one such value would scale all the others to zero.
_ABSURD = np.float32(2**24)


class IntensityScale:
    """One for all of a stream's clouds, set by the first that shows any."""

    def __init__(self, stream: str, notes: list[Note]) -> None:
        self._stream, self._notes = stream, notes
        self._full = 0.0

    def shares(self, sweep: Sweep) -> Array:
        """From 0 to 1, and 0 if the cloud has no intensity."""
        field = sweep.field(*INTENSITY_FIELDS)
        if field is None:
            return np.zeros(len(sweep.xyz), np.float32)
        values = np.where((field > 0) & (field < _ABSURD), field, 0).astype(np.float32)
        if not self._full and (top := float(values.max(initial=0))) > 0:
            self._full = 1 if top <= 1 else 255 if top <= 255 else 2 ** int(top).bit_length()
            sentence = f"{self._stream}: intensity is read as 0 to {self._full:g}."
            self._notes.append(Note("intensity-scale", sentence))
        return (values / (self._full or 1)).clip(max=1)
