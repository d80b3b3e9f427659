"""`calibrate scene`, from a source to its files and its report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carla_sync.calibration import results
from carla_sync.calibration.results import CAMERA_FRAME, Output, Report, plain
from carla_sync.calibration.scene import LEAST_FRAMES, REACH_DEG, Look, SceneResult, refine
from carla_sync.calibration.scene_frames import SceneFrames
from carla_sync.calibration.sources import open_pair
from carla_sync.dataset.extrinsics import Extrinsics, read_extrinsics
from carla_sync.dataset.projection import lens_of
from carla_sync.dataset.source import source_warnings
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.transforms import Array, inverse

_OVERLAYS = 6


@dataclass(frozen=True)
class Options:
    camera: str | None = None
    lidar: str | None = None
    initial: Path | None = None
    frames: int = 24


def run(source: Path, output: Output, options: Options, show: Callable[[float], None]) -> Report:
    initial = read_extrinsics(options.initial) if options.initial else None
    with open_pair(source, options.camera, options.lidar) as (frames, camera, lidar):
        pairs = SceneFrames(frames, camera, lidar, initial)
        chosen = pairs.choose(options.frames)
        used = []
        for done, frame in enumerate(chosen):
            if look := pairs.look(frame):
                used.append((frame, look))
            show((done + 1) / len(chosen))
        result = _refined([look for _, look in used], pairs)

        start = results.start_name(options.initial)
        gaps_px = pairs.gaps_px([frame for frame, _ in used], result)
        optical_from_lidar = inverse(lens_of(camera)[1]) @ result.estimate.camera_from_lidar
        found = Extrinsics(optical_from_lidar, *(s.frame_id or s.name for s in (camera, lidar)))
        offset_s = None
        if result.delay_deviation_s is not None:
            offset_s = result.estimate.delay_s + (camera.offset_ns - lidar.offset_ns) / 1e9
        warnings = [*source_warnings(frames), *pairs.warnings(), *_warnings(result)]
        figures = _figures(result, offset_s, gaps_px, start)
        figures |= {"frames": [frame.name for frame, _ in used], "warnings": warnings}
        shown = used[:: -(-len(used) // _OVERLAYS)]
        overlays = (pairs.overlay(frame, result.estimate) for frame, _ in shown)
        output.write(found.as_yaml(_deviations(result), figures), overlays)
    lines = [
        f"{output.path}: {found.lidar_frame} to {found.camera_frame}, {len(used)} of "
        f"{len(frames)} frames",
        "",
        *results.transform_lines(optical_from_lidar, result.uncertainty, CAMERA_FRAME, "The LiDAR"),
        *_lines(result, offset_s, gaps_px, start),
        "",
        f"Overlays: {output.overlays}",
    ]
    return Report(lines, warnings)


def _refined(looks: Sequence[Look], pairs: SceneFrames) -> SceneResult:
    name = pairs.camera.topic or pairs.camera.name
    if not looks:
        raise CarlaSyncError(
            f"The LiDAR sees almost no edges in the view of {name}; check that the start leads "
            "from the LiDAR to the optical frame, and record poles, cars or markings. A sparse or "
            "short-range LiDAR, or a small image, gives too few as well: use more points a sweep, "
            "a longer range and the whole image."
        )
    result = refine(looks, pairs.start.camera_from_lidar)
    if not result.beats_chance:
        raise CarlaSyncError(
            f"The LiDAR's edges meet those of {name} no better than by chance; start within "
            f"{REACH_DEG:g} degrees, as `carla-sync overlay` shows, or give more frames."
        )
    return result


def _warnings(result: SceneResult) -> Iterator[str]:
    if not result.stands_out:
        yield (
            "The best fit barely stands out, so it may be chance and the result is undetermined; "
            f"look at the overlays, and start within {REACH_DEG:g} degrees or give more frames."
        )
        return
    uncertainty = result.uncertainty
    yield from results.undetermined_warnings(uncertainty, CAMERA_FRAME, "add varied, nearby scenes")
    if "translation" in uncertainty.unknown:
        yield f"The translation is undetermined and kept as given; it takes {LEAST_FRAMES} frames."
    if result.delay_deviation_s is None:
        yield "The time offset is undetermined; it takes poses, and a drive with turns or stops."


def _deviations(result: SceneResult) -> dict[str, Any]:
    delay_s = result.delay_deviation_s and plain(result.delay_deviation_s)
    return results.deviation_entries(result.uncertainty) | {"time_offset_s": delay_s}


def _figures(
    result: SceneResult, offset_s: float | None, gaps_px: Array, start: str
) -> dict[str, Any]:
    return {
        "time_offset_s": offset_s and plain(offset_s),
        "undetermined": results.undetermined_entries(result.uncertainty),
        "stands_out": result.stands_out,
        "translation_refined": result.moved_translation,
        "held_out_edge_gap_px": plain(gaps_px[1], 3),
        "held_out_agreement": plain(result.held_out_score, 2),
        "start": {
            "source": start,
            "error": plain(gaps_px[0], 3),
            "agreement": plain(result.start_score, 2),
            "improved": result.improved,
        },
    }


def _lines(
    result: SceneResult, offset_s: float | None, gaps_px: Array, start: str
) -> Iterator[str]:
    if offset_s is not None and result.delay_deviation_s is not None:
        deviation_ms = 1e3 * result.delay_deviation_s
        yield f"Add to the camera's stamps: {1e3 * offset_s:.1f} +/- {deviation_ms:.1f} ms"
    yield "Held-out depth edges miss the image's by {1:.2f} px, and at the start by {0:.2f}".format(
        *gaps_px
    )
    scores = f"held-out agreement {result.held_out_score:.1f} against {result.start_score:.1f}"
    if not result.improved:
        doubt = results.WITHIN_CHANCE if result.held_out_score > result.start_score else ""
        yield f"The search found nothing better than {start} ({scores}{doubt}), and keeps it."
    elif not result.stands_out:
        yield f"The file holds an unconfirmed fit, which scores higher than {start} ({scores})."
    else:
        kept = "" if result.moved_translation else " Its translation is kept."
        yield f"This improves on {start} ({scores}).{kept}"
