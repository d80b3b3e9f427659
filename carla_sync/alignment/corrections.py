"""Searches for the change of time or mount that best lays depth edges on image edges."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_sync.alignment.edges import EdgesInView, edge_distances, reach_px
from carla_sync.geometry.camera_model import NEAR_M, CameraModel
from carla_sync.geometry.transforms import Array

MAX_TURN_DEG = 3.0
MAX_DELAY_S = 0.2
PROBE_DEG, PROBE_S = 1.0, 0.03
# A correction is seven numbers: a turn in radians and a shift in metres, applied to points in
# the camera's frame, and seconds added to the camera's time.
TURN, SHIFT, DELAY = [0, 1, 2], [3, 4, 5], [6]
_FIRST_STEPS = np.array([*[math.radians(0.4)] * 3, *[0.08] * 3, 0.008])
_LIMITS = np.array([*[math.radians(MAX_TURN_DEG + 1)] * 3, *[1.0] * 3, MAX_DELAY_S])
_MOST_EDGES = 8000
_COARSE_EDGES = 600
_STRIPS = 12
_LEVELS_PER_REACH = 100


class Evidence(NamedTuple):
    """One camera in one frame."""

    edges: EdgesInView
    # `image_edges`, through np.packbits along the rows.
    packed_image_edges: Array
    # The camera's velocity and angular velocity in its own axes. Zero if unknown.
    velocity_m_s: Array
    angular_rad_s: Array
    is_moving: bool


class Fit(NamedTuple):
    correction: Array
    # For each edge, its gap under the correction that the other half of the edges chose.
    held_out_px: Array


class Fits(NamedTuple):
    none: Fit
    delay: Fit
    turn: Fit
    mount: Fit
    both: Fit
    # Each edge's mean gap when the mount is wrong by degrees.
    chance_px: Array
    # Edges with one number share their errors: they are neighbours, or the same thing seen again.
    groups: Array
    # 4 x 2 x N: each edge's gap under a turn about x, y and z and under a delay, either way.
    probed_px: Array


def fit_corrections(evidence: Sequence[Evidence], lens: CameraModel) -> Fits:
    """Each half of the image's upright strips is judged by what the other half chose, so that a
    correction with more freedom gains nothing by it."""
    gaps = _Gaps(evidence, lens)
    halves = [np.flatnonzero(gaps.strip % 2 == side) for side in (0, 1)]
    chosen = [_search(gaps, half) for half in halves]
    fits = []
    for pair in zip(*chosen, strict=True):
        held_out_px = np.empty(len(gaps.strip))
        for correction, half in zip(pair, halves[::-1], strict=True):
            held_out_px[half] = gaps.under(correction[None], half)[0]
        fits.append(Fit(np.mean(pair, axis=0), held_out_px))
    wrong = _corrections(TURN, np.radians(list(itertools.product((-2.5, 2.5), repeat=3))))
    probes = _corrections(TURN + DELAY, np.diag([*[math.radians(PROBE_DEG)] * 3, PROBE_S]))
    none, delay, turn, mount, both = fits
    every = np.arange(len(gaps.strip))
    chance_px = gaps.under(turn.correction + wrong, every).mean(axis=0)
    probed_px = np.stack([gaps.under(side * probes, every) for side in (-1, 1)], axis=1)
    return Fits(none, delay, turn, mount, both, chance_px, gaps.groups, probed_px)


class _Gaps:
    def __init__(self, evidence: Sequence[Evidence], lens: CameraModel) -> None:
        self._lens, self._reach_px = lens, reach_px(lens)
        self._level_px = self._reach_px / _LEVELS_PER_REACH
        self._distances = np.empty((len(evidence), 2, lens.height, lens.width), np.uint8)
        for levels, one in zip(self._distances, evidence, strict=True):
            edges = np.unpackbits(one.packed_image_edges, axis=-1, count=lens.width).view(bool)
            levels[:] = np.minimum(edge_distances(edges) / self._level_px + 0.5, 255)
        frame = np.repeat(range(len(evidence)), [len(one.edges.xyz) for one in evidence])
        kept = np.random.default_rng(0).permutation(len(frame))[:_MOST_EDGES]
        parts = zip(*(one.edges for one in evidence), strict=True)
        xyz, pixels, layer, slack_px = (np.concatenate(part)[kept] for part in parts)
        frame = frame[kept]
        self._xyz, self._slack_px = xyz.astype(np.float32), slack_px.astype(np.float32)
        self._start = (2 * frame + layer) * lens.height * lens.width
        self.strip = (pixels[:, 0].clip(0) * _STRIPS / lens.width).astype(int)
        place = np.array([i + 1 if one.is_moving else 0 for i, one in enumerate(evidence)])
        self.groups = place[frame] * _STRIPS + self.strip
        self.velocity_m_s = np.array([one.velocity_m_s for one in evidence])[frame]
        self.angular_rad_s = np.array([one.angular_rad_s for one in evidence])[frame]
        # 7 x N x 3: how each point moves with each number of a correction.
        self._moves = np.array(
            [
                *(np.cross(axis, xyz) for axis in np.eye(3)),
                *(np.broadcast_to(axis, xyz.shape) for axis in np.eye(3)),
                -self.velocity_m_s - np.cross(self.angular_rad_s, xyz),
            ],
            np.float32,
        )

    def under(self, corrections: Array, edges: Array) -> Array:
        """K x N gaps in pixels, for K corrections."""
        lens = self._lens
        moves = np.tensordot(corrections.astype(np.float32), self._moves[:, edges], 1)
        xyz = self._xyz[edges] + moves
        xyz[..., 2] = np.maximum(xyz[..., 2], NEAR_M)
        pixels = lens.project(xyz) + 0.5
        u = pixels[..., 0].clip(0, lens.width - 1).astype(int)
        v = pixels[..., 1].clip(0, lens.height - 1).astype(int)
        levels = self._distances.take(self._start[edges] + v * lens.width + u)
        return (levels * np.float32(self._level_px) - self._slack_px[edges]).clip(0, self._reach_px)

    def best(self, corrections: Array, edges: Array) -> Array:
        """Of equals, the first."""
        return corrections[self.under(corrections, edges).mean(axis=1).argmin()]


def _search(gaps: _Gaps, edges: Array) -> list[Array]:
    """No correction, then the best delay, turn, turn with shift, and turn with delay."""
    few = edges[:_COARSE_EDGES]
    turns = np.radians(list(itertools.product(_outwards(MAX_TURN_DEG, 4), repeat=3)))
    turns, delays = _corrections(TURN, turns), _corrections(DELAY, _outwards(MAX_DELAY_S, 25))
    delay = _descend(gaps, edges, [gaps.best(delays, edges)], DELAY)
    turn = _descend(gaps, edges, [np.zeros(7), gaps.best(turns, few)], TURN)
    # At a steady speed, this mount has the very effect of that delay.
    rates = np.hstack([gaps.angular_rad_s, gaps.velocity_m_s])[edges]
    mimic = np.append(-delay[DELAY] * np.median(rates, axis=0), 0)
    mount = _descend(gaps, edges, [turn, mimic], TURN + SHIFT)
    starts = [gaps.best(turn + delays, edges), gaps.best(delay + turns, few)]
    return [np.zeros(7), delay, turn, mount, _descend(gaps, edges, starts, TURN + DELAY)]


def _descend(gaps: _Gaps, edges: Array, starts: list[Array], free: list[int]) -> Array:
    """The gaps come from a table and have no gradient, so steps are tried and then halved. Steps
    of two numbers at once follow the valleys where a turn and a shift nearly cancel."""
    signs = [s for s in itertools.product((0, -1, 1), repeat=len(free)) if np.count_nonzero(s) < 3]
    steps = _corrections(free, np.array(signs)) * _FIRST_STEPS
    ends = []
    for correction in starts:
        for scale in (1, 1 / 2, 1 / 4, 1 / 8):
            for _ in range(12):
                before = correction
                correction = gaps.best(np.clip(before + scale * steps, -_LIMITS, _LIMITS), edges)
                if (correction == before).all():
                    break
        ends.append(correction)
    return gaps.best(np.array(ends), edges)


def _corrections(free: list[int], values: Array) -> Array:
    corrections = np.zeros((len(values), 7))
    corrections[:, free] = values.reshape(len(values), -1)
    return corrections


def _outwards(limit: float, steps: int) -> Array:
    """From zero, so that where the data cannot choose, the smallest change wins."""
    return np.array(sorted(np.linspace(-limit, limit, 2 * steps + 1), key=abs))
