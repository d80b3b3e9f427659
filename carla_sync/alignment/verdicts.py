"""The likelier cause of a bad overlay.

A wrong time moves points in step with the vehicle's speed, and not at all when it stands. A wrong
mount moves them alike in every frame.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from carla_sync.alignment import corrections
from carla_sync.alignment.corrections import DELAY, SHIFT, TURN, Evidence, Fit
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array

ALIGNED, TIMING, EXTRINSICS, UNDETERMINED = "aligned", "timing", "extrinsics", "undetermined"

_LEAST_EDGES = 100
# Smaller corrections are within what edges can measure.
_LEAST_DELAY_S, _LEAST_TURN_DEG, _LEAST_SHIFT_M = 0.008, 0.3, 0.08
_STANDARD_ERRORS = 3.0
# Shares of the way from a chance score to the best one.
_HINTS, _MATTERS, _SEPARATES = 0.15, 0.04, 0.02
_BELOW_CHANCE = 0.1
_VARIED_SHARE = 0.25


class Verdict(NamedTuple):
    verdict: str
    reason: str
    figures: dict[str, Any]


def judge(evidence: Sequence[Evidence], lens: CameraModel, *, knows_motion: bool) -> Verdict:
    count = sum(len(one.edges.xyz) for one in evidence)
    if count < _LEAST_EDGES:
        reason = f"The data cannot tell: {count} depth edges are in view, of {_LEAST_EDGES} needed."
        return Verdict(UNDETERMINED, reason, {})
    return _Comparison(evidence, lens, knows_motion).verdict()


class _Comparison:
    def __init__(self, evidence: Sequence[Evidence], lens: CameraModel, knows_motion: bool) -> None:
        self._fits = fits = corrections.fit_corrections(evidence, lens)
        self._moves, self._knows_motion = any(one.is_moving for one in evidence), knows_motion
        speeds_m_s = np.linalg.norm([one.velocity_m_s for one in evidence], axis=1)
        self._speed_varies = speeds_m_s.std() > _VARIED_SHARE * speeds_m_s.mean()
        self._best = min(fits[:5], key=lambda fit: fit.held_out_px.mean())
        self._span_px = float(fits.chance_px.mean() - self._best.held_out_px.mean())
        # A shift is named only where a turn alone does not do.
        self._mount = fits.mount if self._beats(fits.mount, fits.turn, _MATTERS) else fits.turn

    def verdict(self) -> Verdict:
        if not self._beats_chance(self._best):
            return self._say(
                UNDETERMINED,
                "The data cannot tell: depth edges meet image edges no better than by chance, "
                f"with any turn up to {corrections.MAX_TURN_DEG:g} degrees or delay up to "
                f"{corrections.MAX_DELAY_S * 1e3:g} ms. Look at the overlays.",
            )
        return self._fault() or self._agreement()

    def _fault(self) -> Verdict | None:
        none, delay, _, _, both = self._fits[:5]
        mount = self._mount
        lead_px = mount.held_out_px - delay.held_out_px
        if self._needs_both():
            reason = f"Both are off: {_lateness(both)}, and {_movement(both)}."
            return self._say(TIMING if lead_px.mean() > 0 else EXTRINSICS, reason, both)
        is_late = self._moves and _is_late(delay) and self._beats(delay, none, _SEPARATES)
        is_moved = _is_moved(mount) and self._beats(mount, none)
        # A mount cannot follow a changing speed, so any lead of one number over six then counts.
        time_leads = lead_px.mean() > 0 and (self._speed_varies or self._beats(delay, mount))
        if is_late and (time_leads or not is_moved):
            return self._say(TIMING, f"The error grows with speed: {_lateness(delay)}.", delay)
        if is_late and not self._beats(mount, delay, _SEPARATES):
            return self._say(
                UNDETERMINED,
                f"The overlay is off, and the data cannot tell whether {_lateness(delay)} or "
                f"{_movement(mount)}. Record a stop or a change of speed.",
            )
        if is_moved and not self._knows_motion and mount is self._fits.mount:
            return self._say(
                UNDETERMINED,
                "The overlay is off, and with no poses the data cannot tell whether "
                f"{_movement(mount)} or the vehicle moved between sweep and exposure.",
            )
        if is_moved:
            return self._say(EXTRINSICS, f"A fixed error fits best: {_movement(mount)}.", mount)
        return None

    def _agreement(self) -> Verdict:
        """That no fault is proven means little unless one would have shown."""
        fits, least_px = self._fits, _MATTERS * self._span_px
        losses_px = fits.probed_px - fits.none.held_out_px
        *turns, delay = (all(self._is_clear(side, least_px, 2) for side in p) for p in losses_px)
        leads = [fit for fit in (fits.delay, fits.turn) if _is_late(fit) or _is_moved(fit)]
        gain_px = max([0, *((fits.none.held_out_px - fit.held_out_px).mean() for fit in leads)])
        is_doubted = gain_px > _HINTS * self._span_px or losses_px.mean(axis=2).min() < -least_px
        if is_doubted or not any(turns) or not self._beats_chance(fits.none):
            reason = "The data cannot tell: too few edges agree. More frames or scenes would help."
            return self._say(UNDETERMINED, reason)
        said = ["No other time or mount fits the edges clearly better."]
        if axes := " or ".join(axis for axis, shows in zip("xyz", turns, strict=True) if not shows):
            said.append(f"A turn of {corrections.PROBE_DEG:g} degree about {axes} might not show.")
        if not self._moves:
            why = "the vehicle stands still" if self._knows_motion else "there are no poses"
            said.append(f"Timing is untested, as {why}.")
        elif not delay:
            said.append(f"A delay of {corrections.PROBE_S * 1e3:g} ms might not show.")
        return self._say(ALIGNED, " ".join(said))

    def _needs_both(self) -> bool:
        both, others = self._fits.both, (self._fits.none, self._fits.delay, self._fits.mount)
        is_large = self._moves and _is_late(both) and _is_moved(both)
        return is_large and all(self._beats(both, other) for other in others)

    def _beats(self, one: Fit, other: Fit, share: float = _MATTERS) -> bool:
        return self._is_clear(other.held_out_px - one.held_out_px, share * self._span_px)

    def _beats_chance(self, fit: Fit) -> bool:
        chance_px = self._fits.chance_px
        return self._is_clear(chance_px - fit.held_out_px, _BELOW_CHANCE * chance_px.mean())

    def _is_clear(self, gains_px: Array, least_px: float, errors: float = _STANDARD_ERRORS) -> bool:
        gain_px = gains_px.mean()
        error_px = np.linalg.norm(np.bincount(self._fits.groups, gains_px - gain_px)) / len(
            gains_px
        )
        return bool(gain_px > max(least_px, errors * error_px))

    def _say(self, verdict: str, reason: str, fit: Fit | None = None) -> Verdict:
        fits = self._fits
        scores = {
            "as_given": fits.none.held_out_px,
            "best_time": fits.delay.held_out_px,
            "best_mount": self._mount.held_out_px,
            "chance": fits.chance_px,
        }
        figures: dict[str, Any] = {
            "held_out_px": {name: round(float(px.mean()), 3) for name, px in scores.items()}
        }
        if fit and _is_late(fit):
            figures["camera_late_ms"] = round(-1e3 * fit.correction[DELAY].item(), 1)
        if fit and _is_moved(fit):
            figures["turn_deg"] = np.degrees(fit.correction[TURN]).round(2).tolist()
            figures["shift_m"] = fit.correction[SHIFT].round(3).tolist()
        return Verdict(verdict, reason, figures)


def _turn_deg(fit: Fit) -> float:
    return math.degrees(np.linalg.norm(fit.correction[TURN]))


def _shift_m(fit: Fit) -> float:
    return float(np.linalg.norm(fit.correction[SHIFT]))


def _is_late(fit: Fit) -> bool:
    return abs(fit.correction[DELAY].item()) >= _LEAST_DELAY_S


def _is_moved(fit: Fit) -> bool:
    return _turn_deg(fit) >= _LEAST_TURN_DEG or _shift_m(fit) >= _LEAST_SHIFT_M


def _lateness(fit: Fit) -> str:
    delay_ms = 1e3 * fit.correction[DELAY].item()
    side = "late" if delay_ms < 0 else "early"
    return f"the camera's stamps are about {abs(delay_ms):.0f} ms {side}"


def _movement(fit: Fit) -> str:
    shift = f" and {_shift_m(fit):.2f} m" if _shift_m(fit) else ""
    return f"the mount is off by about {_turn_deg(fit):.1f} degrees{shift}"
