"""One run, as a program: a CARLA client cannot outlive its server, and can abort its process.

It reads its job as a line of JSON, and stops early when its standard input closes, as it does
when whoever started it is killed.
"""

import json
import logging
import os
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from carla_sync.campaign.folder import ATTEMPTS, RUN_FILE
from carla_sync.errors import CarlaSyncError
from carla_sync.files.output import hold, replace_text
from carla_sync.process import stop_on_signals, tune_for_large_buffers


def main() -> None:
    tune_for_large_buffers()
    logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)
    stop = stop_on_signals()
    job = json.loads(sys.stdin.readline())

    def watch() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        _record(job, stop)
    except CarlaSyncError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: Cannot write to {job['folder']} ({error.strerror}); check its disk.")


def _record(job: dict[str, Any], stop: threading.Event) -> None:
    from carla_sync.collect import collect
    from carla_sync.files.config import Document
    from carla_sync.rig.loading import parse_rig
    from carla_sync.simulation.backends import make_simulator

    folder, attempt = Path(job["folder"]), Path(job["attempt"])
    finished = folder / job["name"]
    with ExitStack() as held:
        # A killed campaign's process may still be using this server, or finishing this run.
        for name in (job["server"], job["name"]):
            _wait_for(folder / ATTEMPTS / ".locks" / quote(name), held, stop)
        if finished.exists():
            return
        rig = parse_rig(Document(Path(job["name"]), job["rig"]))
        simulator = make_simulator(job["simulator"], job["host"], job["port"], stop)
        sidecar = collect(rig, simulator, attempt, stop=stop)
        if sidecar["status"] != "complete":
            raise CarlaSyncError(sidecar["reason"])
        sync = sidecar["sync"]
        gaps_ms = (stream.get("max_ms") or 0.0 for stream in sync["streams"].values())
        figures = {
            "server": job["server"],
            "frames": sync["frames"],
            "incomplete_frames": sync["incomplete_frames"],
            "max_gap_ms": max(gaps_ms, default=0.0),
            "classes": _objects_by_class(attempt),
        }
        replace_text(attempt / RUN_FILE, json.dumps(figures, indent=2) + "\n")
        attempt.rename(finished)


def _wait_for(lock: Path, held: ExitStack, stop: threading.Event) -> None:
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    while not stop.is_set():
        try:
            return held.enter_context(hold(lock))
        except BlockingIOError:
            stop.wait(0.2)
    raise CarlaSyncError("The run was stopped before it began.")


def _objects_by_class(recording: Path) -> dict[str, int]:
    """Each object with a ground-truth box counts once."""
    from carla_sync.bags.bag import Bag
    from carla_sync.messages.boxes import decode_boxes_3d
    from carla_sync.messages.topics import OBJECTS

    with Bag(recording) as bag:
        messages = bag.messages(OBJECTS) if OBJECTS in bag.topics else ()
        classes = {box.id: box.class_name for found in messages for box in decode_boxes_3d(found)}
    return dict(sorted(Counter(classes.values()).items()))


if __name__ == "__main__":
    main()
