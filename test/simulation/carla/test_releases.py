"""Which release a server is taken for, and what is particular to CARLA 1.0."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.releases import RELEASES, parse_release
from carla_sync.simulation.carla import settings
from carla_sync.simulation.carla.connection import agreed_release
from simulation.carla.server import PROFILES, Server
from support.rigs import sensor

UNSURE, UNKNOWN = "Cannot tell whether", "not a release that carla_sync knows"


@pytest.mark.parametrize(
    ("server", "client", "release", "warnings"),
    [
        ("0.9.16", "0.9.16", (0, 9, 16), []),
        ("1.0", "1.0", (1, 0, 0), []),
        ("1.0-82c52a7c2", "1.0-82c52a7c2", (1, 0, 0), []),
        ("1.0-82c52a7c2", "1.0", (1, 0, 0), [UNSURE]),
        ("0.9.15-226-g5c2d2978a", "0.9.15", (0, 9, 15), [UNSURE, UNKNOWN]),
        ("0.9.15-226-g5c2d2978a", "0.9.15-226-g5c2d2978a", (0, 9, 15), [UNKNOWN]),
        ("0.9.15.2", "0.9.15.2", (0, 9, 15), [UNKNOWN]),
        ("0.9.15-dirty", "0.9.15-dirty", (0, 9, 15), []),
        ("3f9c2ab", "0.9.16", (0, 9, 16), [UNSURE, UNKNOWN]),
        ("3f9c2ab", "3f9c2ab", (0, 9, 15), [UNKNOWN]),
        ("1.1", "1.1", (1, 0, 0), [UNKNOWN]),
        ("0.9.17", "0.9.17", (0, 9, 16), [UNKNOWN]),
        ("0.9.12", "0.9.12", (0, 9, 13), [UNKNOWN]),
    ],
)
def test_a_release_is_never_guessed_silently(caplog, server, client, release, warnings):
    assert agreed_release(server, client, "gpu1:2000") == release
    assert all(words in said for words, said in zip(warnings, caplog.messages, strict=True))


def test_the_manual_has_a_client_for_each_release_and_the_extra_takes_no_source_archive():
    """Where PyPI has no wheel, pip would otherwise fall back to 0.9.5's source, which fails."""
    root = Path(__file__).parents[3]
    manual = (
        (root / "docs/reference/carla.md")
        .read_text()
        .partition("## Releases")[2]
        .partition("\n## ")[0]
    )
    rows = [line.split("|")[1:-1] for line in manual.splitlines() if re.match(r"\| \d", line)]
    on_jazzy = {parse_release(name.strip()): r[3].strip() for r in rows for name in r[0].split(",")}
    assert on_jazzy.keys() == RELEASES.keys()
    assert (on_jazzy[0, 9, 15], on_jazzy[0, 9, 16]) == ("no", "yes")
    assert re.search(r'"carla": \["carla>=(.*?)"', (root / "setup.py").read_text())[1] == "0.9.15"


def test_the_client_from_pypi_is_refused_on_1_0():
    with pytest.raises(CarlaSyncError, match=r"is 1\.0 but the client is 0\.9\.16"):
        agreed_release("1.0", "0.9.16", "gpu1:2000")


@pytest.mark.parametrize(("span_m", "is_large"), [(1500, False), (2500, True)])
def test_town15_is_large_only_if_it_is_wide(span_m, is_large):
    places = [SimpleNamespace(location=SimpleNamespace(x=x, y=0, z=0)) for x in (0, span_m)]
    town = SimpleNamespace(name="Carla/Maps/Town15", get_spawn_points=lambda: places)
    assert settings.is_large(town) == is_large


def test_a_source_build_with_another_wire_format_is_explained(collect):
    with Server(replace(PROFILES["0.9.15"], shifts_attribute_types=True)) as server:
        server.api.version = lambda: "0.9.15-226-g5c2d2978a"
        run = collect(server, sensor("imu"))
    assert UNSURE in run.stderr
    assert "install the client that was built with it" in run.error


def test_1_0_takes_a_towns_old_name_the_weather_and_a_camera_profile(serve, collect):
    kitti = sensor("rgb", {"post_process_profile": "LegacyCCD"})
    keys = {"map": "Town05", "weather": {"precipitation": 80}, "duration": 0.1}
    run = collect(serve("1.0"), kitti, **keys)
    sidecar = run.complete().sidecar
    assert (sidecar["map"], sidecar["weather"]["precipitation"]) == ("Town05_Opt", 80)
    assert run.spawned("sensor.camera.rgb")[0].attributes["post_process_profile"] == "LegacyCCD"
    assert "Warning" not in run.stderr


def test_1_0_refuses_a_gamma_even_at_our_default(serve, collect):
    assert "no attribute gamma" in collect(serve("1.0"), sensor("rgb", {"gamma": 2.2})).error


def test_a_large_map_of_1_0_needs_no_hero(serve, collect):
    collect(serve("1.0"), sensor("imu"), map="Town12", role_name="car", duration=0.1).complete()
