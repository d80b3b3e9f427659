"""A stand-in for a CARLA server, which the official client can drive.

    with Server(PROFILES["0.9.15"], Quirks(image_delay_s=0.05)) as server:
        ...  # connect to 127.0.0.1:server.port

It listens on the loopback only. `PYTHONPATH=test python -m simulation.carla.server` runs one.
"""

from simulation.carla.server.profiles import PROFILES, Quirks
from simulation.carla.server.server import Server

__all__ = ["PROFILES", "Quirks", "Server"]
