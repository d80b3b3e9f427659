"""`carla-sync smoke-test` on the official client."""

import json
from dataclasses import replace

from simulation.carla.runs import empty_town, left_circle, state_of
from simulation.carla.server.town import street


def smoke(client, server, duration_s):
    address = ["--host", "127.0.0.1", "--port", server.port]
    result = client.run("0.9.16", ["smoke-test", *address, "--duration", duration_s, "--json"])
    report = json.loads(result.stdout)
    return result, report, {check["name"]: check["result"] for check in report["checks"]}


def test_a_sound_server_passes_every_check_and_is_left_as_it_was(client, serve):
    circle = left_circle(20, 1, -12, -29)
    server = serve(scene=replace(street(), routes=[lambda t: circle(4 * t + t**2)]))
    before = state_of(server)
    result, report, results = smoke(client, server, 0.6)
    assert result.code == 0 and set(results.values()) == {"passed"}, result.stdout
    assert report["carla_version"] == "0.9.16" and "127.0.0.1" not in result.stdout
    assert report["map"] == "Town05" and {"map change", "boxes", "labels", "walkers"} < {*results}
    assert state_of(server) == before


def test_a_server_that_dies_still_gives_a_report(client, serve):
    result, _, results = smoke(client, serve(scene=empty_town(left_circle(20, 8)), dies_at=25), 1)
    assert result.code == 1 and "Traceback" not in result.stderr
    assert results["run"] == results["counts"] == "FAILED"
