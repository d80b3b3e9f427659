"""The server's side of benchmarks/server_busy.py. Prints its figures as JSON."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.steady import steady
from simulation.carla.clients import Clients
from simulation.carla.runs import ONE_TICK_AT_A_TIME, WARM_UP, Run, empty_town, straight
from simulation.carla.server import Quirks, Server
from support.rigs import sensor

TICKS, TICK_HZ = 40, 20
WIDTH, HEIGHT = 800, 600
IMAGE = np.random.default_rng(0).integers(0, 32, (HEIGHT, WIDTH, 4), np.uint8)
# Otherwise compressing and storing hide in the wait for the next tick, and are not counted as work.
UNTIL_STORED = """
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.simulation.loop import _TickLoop
write, tick, writers = McapWriter.write, _TickLoop._tick, set()
McapWriter.write = lambda writer, *message: (writers.add(writer), write(writer, *message))
_TickLoop._tick = lambda loop: (tick(loop), [writer._wait_for_pending() for writer in writers])
"""


def record(client, folder, tick_s, code=""):
    """The server's busy share, and the seconds that we worked on a tick."""
    view = {"image_size_x": WIDTH, "image_size_y": HEIGHT}
    sensors = [sensor("rgb", view, rate_hz=TICK_HZ), sensor("depth", view, rate_hz=TICK_HZ)]
    town = empty_town(straight(0, 32, 5), replayed=lambda _name, _mount: IMAGE)
    with Server(quirks=Quirks(tick_s=tick_s), scene=town) as server:
        run = Run(client, server, folder, *sensors, duration=TICKS / TICK_HZ, code=code)
    wall_s = run.complete().sidecar["wall_time_sec"]
    began_s, ended_s = np.array([server.busy_s[WARM_UP + n + 1] for n in range(TICKS)]).T
    busy = (ended_s - began_s).sum() / (ended_s[-1] - began_s[0])
    return busy, (wall_s["converting"] + wall_s["writing"]) / TICKS


def main(scratch):
    client, folders = Clients(scratch), (scratch / f"run{n}" for n in itertools.count())

    def work_s(code):
        return steady(lambda: record(client, next(folders), 0, ONE_TICK_AT_A_TIME + code)[1]).median

    def busy_share(tick_s, code=""):
        return steady(lambda: record(client, next(folders), tick_s, code)[0]).median

    tick_s, short_tick_s = work_s(UNTIL_STORED), work_s("")
    figures = {
        "overlapped": busy_share(tick_s),
        "serial": busy_share(tick_s, ONE_TICK_AT_A_TIME),
        "tick_ms": 1000 * tick_s,
        "overlapped_with_short_tick": busy_share(short_tick_s),
        "short_tick_ms": 1000 * short_tick_s,
    }
    client.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
