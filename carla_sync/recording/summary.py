"""A finished recording's sidecar, as a few lines for a person."""

from pathlib import Path

from carla_sync.recording.sidecar import Sidecar


def summarise(folder: Path, sidecar: Sidecar) -> str:
    size_mb = sum(path.stat().st_size for path in folder.glob("*.mcap")) / 1e6
    duration_s, sync = sidecar["recording_duration_sec"], sidecar["sync"]
    source = f"the {sidecar['simulator']} simulator" if sidecar["simulator"] else "live topics"
    lines = [
        f"{folder}: {sidecar['status']}, {duration_s:g} s from {source}, {size_mb:,.1f} MB",
        "",
        *_topic_table(sidecar),
        "",
        f"Frames: {sync['frames']} complete, {sync['incomplete_frames']} incomplete, within "
        f"{sync['threshold_ms']:g} ms of {sync['reference']}",
    ]
    for sensor_id, found in sidecar.get("measured", {}).items():
        if found.get("rays_cast"):
            lines.append(
                f"{sensor_id}: {found['points']:,} points from {found['rays_cast']:,} rays cast "
                f"({found['points'] / found['rays_cast']:.0%}); "
                f"{found.get('dropped_off_points', 0):,} dropped off, "
                f"{found['invalid_points']:,} invalid"
            )
    wall_s = sidecar.get("wall_time_sec", {})
    if total_s := sum(wall_s.values()):
        lines.append(
            f"Wall time: {total_s:.1f} s ({duration_s / total_s:.2f}x real time): waiting for the "
            f"simulator {wall_s['simulator']:.1f} s, converting {wall_s['converting']:.1f} s, "
            f"writing {wall_s['writing']:.1f} s"
        )
    return "\n".join(lines)


def _topic_table(sidecar: Sidecar) -> list[str]:
    width = max(map(len, sidecar["topics"]))
    lines = [f"{'topic':<{width}}  expected  written  max gap ms  left out"]
    for topic, entry in sidecar["topics"].items():
        gap_ms = sidecar["sync"]["streams"].get(topic, {}).get("max_ms")
        gap = "" if gap_ms is None else f"{gap_ms:.1f}"
        reasons = ", ".join(f"{count} {reason}" for reason, count in entry["left_out"].items())
        row = (
            f"{topic:<{width}}  {entry['expected']:>8}  {entry['written']:>7}  {gap:>10}  {reasons}"
        )
        lines.append(row.rstrip())
    return lines
