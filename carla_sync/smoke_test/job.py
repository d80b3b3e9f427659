"""Records the smoke test's rig, and reports on it."""

import platform
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from carla_sync import __version__
from carla_sync.api import Matching, open_dataset
from carla_sync.collect import collect
from carla_sync.messages import topics
from carla_sync.recording.sidecar import Sidecar
from carla_sync.rig.model import Rig
from carla_sync.simulation.planning import data_topic, plan_topics
from carla_sync.simulation.protocol import Simulator
from carla_sync.smoke_test.axes import check_axes
from carla_sync.smoke_test.checks import Check, judged
from carla_sync.smoke_test.views import check_views

_FACTS = ("simulator", "carla_version", "carla_client_version", "map", "ego_vehicle")


def smoke_test(
    rig: Rig,
    simulator: Simulator,
    folder: Path,
    *,
    stop: threading.Event | None = None,
    on_tick: Callable[[float], None] = lambda _elapsed_s: None,
) -> dict[str, Any]:
    """Records `smoke_rig` into `folder`. The report names no host, user or path of its own."""
    sidecar = collect(rig, simulator, folder, stop=stop, on_tick=on_tick)
    checks = list(_counts(rig, sidecar))
    if sidecar["sync"]["frames"]:
        streams = [*map(data_topic, rig.sensors), topics.ODOMETRY]
        matching = Matching(reference=streams[0], topics=streams[1:])
        with open_dataset(folder, matching=matching) as dataset:
            frames = list(dataset)
            checks += [*check_axes(frames), *check_views(frames)]
    return {
        "carla_sync": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{key: sidecar[key] for key in _FACTS if sidecar.get(key)},
        "simulated_s": sidecar["recording_duration_sec"],
        "wall_s": round(sum(sidecar["wall_time_sec"].values()), 1),
        "checks": [check._asdict() for check in checks],
    }


def _counts(rig: Rig, sidecar: Sidecar) -> Iterator[Check]:
    yield judged("run", sidecar["status"] == "complete", sidecar["reason"] or "complete")
    planned = {topic.name: topic.planned for topic in plan_topics(rig)}
    wrong = [
        f"{name} has {entry['written']} of {planned[name]} {entry['left_out']}"
        for name, entry in sidecar["topics"].items()
        if name in planned and entry["written"] != planned[name]
    ]
    whole = f"{sum(planned.values())} messages on {len(planned)} topics, as planned"
    yield judged("counts", not wrong, "; ".join(wrong) or whole)
    sync = sidecar["sync"]
    gap_ms = max(stream.get("max_ms") or 0 for stream in sync["streams"].values())
    frames, due = sync["frames"], planned[sync["reference"]]
    detail = f"{frames} of {due} complete, largest gap {gap_ms:g} ms"
    yield judged("frames", frames == due and gap_ms == 0, detail)
