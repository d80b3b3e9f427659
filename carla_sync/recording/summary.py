"""Formats the summary that is printed when a recording has been finished or recovered."""

from pathlib import Path

from carla_sync.files.text import table
from carla_sync.recording.sidecar import DATA_FILES, Sidecar


def summarise(folder: Path, sidecar: Sidecar) -> str:
    """Returns a short text for the user about a finished recording."""
    size_mb = sum(path.stat().st_size for name in DATA_FILES for path in folder.glob(name)) / 1e6
    duration_s, sync = sidecar.recording_duration_sec or 0, sidecar.sync
    source = f"the {sidecar.simulator} simulator" if sidecar.is_simulated else "live topics"
    lines = [
        f"{folder}: {sidecar.status}, {round(duration_s, 2):g} s from {source}, {size_mb:,.1f} MB",
        "",
        _topic_table(sidecar),
        "",
        f"Frames: {sync.frames} complete, {sync.incomplete_frames} incomplete, within "
        f"{sync.threshold_ms:g} ms of {sync.reference or 'no reference'}",
    ]
    if ended := [topic for topic, gaps in sidecar.gaps.items() if gaps and gaps[-1].to_the_end]:
        lines.append(f"Fell silent and never came back: {', '.join(ended)}")
    if sidecar.skipped_topics:
        skipped = (f"{topic} ({one.reason})" for topic, one in sidecar.skipped_topics.items())
        lines.append(f"Skipped: {', '.join(skipped)}")
    for sensor_id, found in sidecar.measured.items():
        if found.get("rays_cast"):
            dropped = found.get("dropped_off_points")
            drop_off = f"{dropped:,} removed by the LiDAR's drop-off model, " if dropped else ""
            lines.append(
                f"{sensor_id}: {found['points']:,} points from {found['rays_cast']:,} rays cast "
                f"({found['points'] / found['rays_cast']:.0%}); "
                f"{drop_off}{found['invalid_points']:,} invalid"
            )
    if (wall_s := sidecar.wall_time_sec) and wall_s.total:
        lines.append(
            f"Wall time: {wall_s.total:.1f} s ({duration_s / wall_s.total:.2f}x real time): "
            f"waiting for the simulator {wall_s.simulator:.1f} s, converting "
            f"{wall_s.converting:.1f} s, writing {wall_s.writing:.1f} s"
        )
    return "\n".join(lines)


def _topic_table(sidecar: Sidecar) -> str:
    rows = []
    for topic, entry in sidecar.topics.items():
        match = sidecar.sync.streams.get(topic)
        gap = "" if match is None or match.max_ms is None else f"{match.max_ms:.1f}"
        reasons = ", ".join(f"{count} {reason}" for reason, count in entry.left_out.items())
        if entry.estimated:
            reasons += f" ({entry.estimated} estimated)"
        if entry.malformed:
            reasons += f" ({entry.malformed} written but malformed)"
        rows.append((topic, entry.total, entry.kept, gap, reasons.strip()))
    return table(rows, ("topic", "expected", "written", "max gap ms", "left out"), figures=4)
