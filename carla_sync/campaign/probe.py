"""A program that prints a CARLA server's maps as JSON, or says why the server is of no use."""

import json
import sys

from carla_sync.errors import CarlaSyncError
from carla_sync.simulation.carla.connection import connect


def main(host: str, port: str, timeout_s: str) -> None:
    try:
        client = connect(host, int(port)).client
        client.set_timeout(float(timeout_s))
        print(json.dumps(list(client.get_available_maps())))
    except CarlaSyncError as error:
        sys.exit(f"Error: {error}")
    except RuntimeError:
        sys.exit(f"Error: The CARLA server at {host}:{port} has stopped answering; restart it.")


if __name__ == "__main__":
    main(*sys.argv[1:])
