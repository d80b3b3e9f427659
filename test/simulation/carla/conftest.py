import itertools
from contextlib import ExitStack

import pytest

from simulation.carla import clients
from simulation.carla.runs import Run
from simulation.carla.server import PROFILES, Quirks, Server


@pytest.fixture(scope="session")
def client(tmp_path_factory, slow):
    if not (clients.PYTHON and clients.CLIENTS):
        pytest.skip("needs the official CARLA client; run `make test-carla`")
    started = clients.Clients(tmp_path_factory.mktemp("client"))
    yield started
    started.close()


@pytest.fixture
def serve():
    with ExitStack() as servers:

        def start(release="0.9.16", scene=None, **quirks):
            return servers.enter_context(Server(PROFILES[release], Quirks(**quirks), scene))

        yield start


@pytest.fixture
def collect(client, tmp_path):
    numbers = itertools.count()
    return lambda server, *sensors, **keys: Run(
        client, server, tmp_path / f"run{next(numbers)}", *sensors, **keys
    )
