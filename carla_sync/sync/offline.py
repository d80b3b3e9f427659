"""The matching rule on streams that are already recorded, in any order."""

from collections.abc import Iterator, Mapping

import numpy as np

from carla_sync.sync.clocks import Times
from carla_sync.sync.synchroniser import Frame, Synchroniser

NO_MATCH = -1


def match(stamps_ns: Mapping[str, Times], reference: str, threshold_ns: int) -> dict[str, Times]:
    """By stream, the index of its message in each frame, or NO_MATCH. There is a frame for each
    reference message, in stamp order. The stamps must not span a jump."""
    chosen = {name: np.full(len(stamps_ns[reference]), NO_MATCH, np.int64) for name in stamps_ns}
    for number, frame in enumerate(_frames(stamps_ns, reference, threshold_ns)):
        for name, index in frame.payloads.items():
            chosen[name][number] = index
    return chosen


def _frames(stamps_ns: Mapping[str, Times], reference: str, threshold_ns: int) -> Iterator[Frame]:
    """Feeds only the two messages around each reference stamp, since no other can be nearest.
    A fast IMU then costs no more than a camera."""
    synchroniser = Synchroniser(list(stamps_ns), reference, threshold_ns)
    order = np.argsort(stamps_ns[reference], kind="stable")
    references_ns = stamps_ns[reference][order]
    others = {}
    for name in stamps_ns.keys() - {reference}:
        distinct, indices = np.unique(stamps_ns[name], return_index=True)
        others[name] = distinct, indices, np.searchsorted(distinct, references_ns)
    fed = dict.fromkeys(others, 0)
    for number, index in enumerate(order):
        for name, (distinct, indices, following) in others.items():
            after = int(following[number])
            for at in range(max(after - 1, fed[name]), min(after + 1, len(distinct))):
                yield from synchroniser.add(name, int(distinct[at]), indices[at])
                fed[name] = at + 1
        yield from synchroniser.add(reference, int(references_ns[number]), index)
    yield from synchroniser.flush()
