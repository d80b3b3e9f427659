"""Chooses a scene's time offset and its key frames."""

import numpy as np

from carla_sync.geometry.transforms import Array

_KEY_PERIOD_NS = 500_000_000
# Image-to-sweep gaps within this of the smallest count as equally good.
_ALIKE_NS = 5_000_000
# A bag that ends this much before a key frame is due still gets it, to allow for jitter.
_EARLY_NS = 20_000_000
_SECOND_NS = 10**9
_PAUSE_NS = 10 * _SECOND_NS


class SceneTimes:
    """Keeps scenes from overlapping in time. Simulated runs all start at the same time, and loaders
    sort all samples by timestamp, which would interleave the scenes."""

    def __init__(self) -> None:
        self._spans_ns: list[tuple[int, int]] = []

    def shift_ns(self, start_ns: int, end_ns: int) -> int:
        """Returns the offset, a whole number of seconds, that moves a scene after all the others.
        It is 0 if the scene overlaps none of them."""
        shift_ns = 0
        if any(start_ns <= end and start <= end_ns for start, end in self._spans_ns):
            free_ns = max(end for _, end in self._spans_ns) + _PAUSE_NS
            shift_ns = (free_ns - start_ns) // _SECOND_NS * _SECOND_NS
        self._spans_ns.append((start_ns + shift_ns, end_ns + shift_ns))
        return shift_ns


def key_frame_choices(times_ns: Array, gaps_ns: Array) -> dict[int, list[int]]:
    """Ranks the frames of each half second as candidates for its key frame. The result is keyed by
    the index of that half second's first frame.

    The best have the smallest gap between images and sweep, which `gaps_ns` gives. Ties go to the
    frame that is nearest to the 2 Hz schedule.
    """
    opening = gaps_ns[times_ns < times_ns[0] + _KEY_PERIOD_NS - _EARLY_NS]
    since_ns = times_ns - times_ns[np.argmax(opening <= opening.min() + _ALIKE_NS)]
    beats = (since_ns + _KEY_PERIOD_NS // 2) // _KEY_PERIOD_NS
    choices = {}
    for indices in np.split(np.arange(len(beats)), np.flatnonzero(np.diff(beats)) + 1):
        beat_ns = beats[indices[0]] * _KEY_PERIOD_NS
        if 0 <= beat_ns <= since_ns[-1] + _EARLY_NS:
            gaps = gaps_ns[indices].clip(min=gaps_ns[indices].min() + _ALIKE_NS)
            order = np.lexsort((abs(since_ns[indices] - beat_ns), gaps))
            choices[int(indices[0])] = indices[order].tolist()
    return choices
