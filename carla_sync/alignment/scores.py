"""The figures of alignment.json: by frame, by camera and overall."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from carla_sync.alignment.shots import Shot
from carla_sync.alignment.verdicts import ALIGNED, EXTRINSICS, TIMING, UNDETERMINED
from carla_sync.geometry.transforms import Array

Row = dict[str, Any]


def row(frame: str, shot: Shot, points: int, gaps_px: Array) -> Row:
    return {
        "frame": frame,
        "score_px": _rounded(gaps_px.mean()) if len(gaps_px) else None,
        "edges": len(gaps_px),
        "points": points,
        "image_after_sweep_ms": None
        if shot.exposure_s is None
        else _rounded(shot.exposure_s * 1e3),
        "motion_compensated": not shot.view.uncompensated,
        "speed_m_s": shot.rates and _rounded(shot.rates.speed_m_s),
        "moving": shot.rates and shot.rates.is_moving,
    }


def has_points(rows: Sequence[Row]) -> bool:
    return any(entry["points"] for entry in rows)


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    scores_px = [entry["score_px"] for entry in rows if entry["edges"]]
    parts = {
        name: [entry for entry in rows if entry["moving"] is moving]
        for name, moving in (("still", False), ("moving", True))
    }
    stability = len(scores_px) > 1 and {
        "deviation_px": _rounded(np.std(scores_px)),
        "frame_to_frame_px": _rounded(abs(np.diff(scores_px)).mean()),
    }
    return {
        "score_px": _score_px(rows),
        "stability": stability or None,
        **{name: {"frames": len(p), "score_px": _score_px(p)} for name, p in parts.items()},
    }


def overall(cameras: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """A fault in any camera outranks doubt, and doubt outranks agreement."""
    by_verdict = {
        verdict: [name for name, entry in cameras.items() if entry["verdict"] == verdict]
        for verdict in (TIMING, EXTRINSICS, UNDETERMINED, ALIGNED)
    }
    verdict = max((TIMING, EXTRINSICS), key=lambda fault: len(by_verdict[fault]))
    if not by_verdict[verdict]:
        verdict = UNDETERMINED if by_verdict[UNDETERMINED] else ALIGNED
    first = by_verdict[verdict][0]
    return {
        "verdict": verdict,
        "reason": f"{first}: {cameras[first]['reason']}",
        "score_px": _score_px([entry for camera in cameras.values() for entry in camera["frames"]]),
    }


def _score_px(rows: Sequence[Row]) -> float | None:
    """Every edge counts alike."""
    edges = sum(entry["edges"] for entry in rows)
    total_px = sum(entry["score_px"] * entry["edges"] for entry in rows if entry["edges"])
    return _rounded(total_px / edges) if edges else None


def _rounded(value: Any) -> float:
    return round(float(value), 3)
