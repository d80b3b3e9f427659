"""A program that prints a CARLA server's maps and vehicles as JSON, or says why it is of no use."""

import json
import sys

from carla_sync.errors import CarlaSyncError
from carla_sync.simulation.carla.connection import connect
from carla_sync.simulation.carla.settings import short_name


def main(host: str, port: str, timeout_s: str) -> None:
    try:
        client = connect(host, int(port)).client
        client.set_timeout(float(timeout_s))
        maps = [short_name(path) for path in client.get_available_maps()]
        vehicles = client.get_world().get_blueprint_library().filter("vehicle.*")
        print(json.dumps({"map": maps, "vehicle": [blueprint.id for blueprint in vehicles]}))
    except CarlaSyncError as error:
        sys.exit(f"Error: {error}")
    except RuntimeError:
        sys.exit(f"Error: The CARLA server at {host}:{port} has stopped answering; restart it.")


if __name__ == "__main__":
    main(*sys.argv[1:])
