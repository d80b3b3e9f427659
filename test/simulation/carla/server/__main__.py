"""Runs a test server until it is interrupted."""

import argparse
import json
import signal
import threading

from simulation.carla.server import PROFILES, Quirks, Server

parser = argparse.ArgumentParser(prog="python -m simulation.carla.server", description=__doc__)
parser.add_argument("--port", type=int, default=2000, help="0 takes any free port")
parser.add_argument("--profile", choices=PROFILES, default="0.9.16")
parser.add_argument("--quirks", type=json.loads, default={}, help='such as {"dies_at": 30}')
arguments = parser.parse_args()

stop = threading.Event()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: stop.set())
with Server(PROFILES[arguments.profile], Quirks(**arguments.quirks), port=arguments.port) as server:
    print(f"127.0.0.1:{server.port}", flush=True)
    stop.wait()
