"""The test server as a program of its own."""

import os
import subprocess
import sys
from pathlib import Path


def test_it_prints_its_address_serves_a_client_and_ends_on_sigterm(client):
    command = [
        sys.executable,
        "-m",
        "simulation.carla.server",
        "--port",
        "0",
        "--profile",
        "0.9.15",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            host, port = server.stdout.readline().split(":")
            code = f"print(carla.Client({host!r}, {int(port)}).get_world().get_map().name)"
            assert client.run("0.9.15", code=code).stdout == "Carla/Maps/Town10HD_Opt\n"
        finally:
            server.terminate()
    assert server.returncode == 0
