import json

import pytest
from click.testing import CliRunner

from carla_sync.campaign.plan import Plan
from carla_sync.cli.main import main
from support.campaigns import write_campaign
from support.rigs import sensor, write_rig

BUILTIN = "simulator: builtin\n"
ALIASES = "a: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(14))
REFUSED = [
    ("", "needs keys such as"),
    ("matirx: {}", "line 1: matirx: unknown key; did you mean matrix?"),
    ("seed: 3", "move it under scenario or matrix"),
    ("sensors: []", "belongs in a rig file"),
    ("rig: default", "servers: list at least one"),
    ("servers: [a:1, A:1]", "servers[1]: a:1 is listed twice"),
    ("servers: ['a:99999']", "is not a server"),
    ("servers: ['-a; b']", "is not a server"),
    ("servers: a:1", "valid list"),
    ("servers: [a]\nworkers: 2", "line 2: workers: each CARLA server records one run"),
    (BUILTIN + "servers: [a]", "give workers instead"),
    (BUILTIN + "workers: 0", "workers: '0' does not fit"),
    (BUILTIN + "rig: nowhere.yaml", "there is no file"),
    (BUILTIN + "rig: " + "x" * 5000, "there is no file"),
    (BUILTIN + "matrix: {seed: 1}", "expected values in a list"),
    (BUILTIN + "matrix: {seed: []}", "expected values in a list"),
    (BUILTIN + "matrix: {seed: [1, 1.0]}", "matrix.seed[1]: '1.0' is listed twice"),
    (BUILTIN + "matrix: {seed: [1, ~]}", "this value is empty"),
    (BUILTIN + "matrix: {seeds: [1]}", "did you mean seed?"),
    (BUILTIN + "matrix: {rig: [kitti, kiti]}", "matrix.rig[1]: there is no file"),
    (BUILTIN + "matrix: {rig: [{sensors: []}]}", "expected a rig's name or path"),
    (BUILTIN + "rig: kitti\nmatrix: {rig: [vlp16]}", "also set at the top"),
    (BUILTIN + "scenario: {rig: kitti}", "move it to the top"),
    (BUILTIN + "matrix: {rig: [vlp16, nuscenes], tick_hz: [10]}", "with rig nuscenes, tick_hz 10"),
    (BUILTIN + "matrix: {id: [a]}", "made from its other values"),
    (BUILTIN + "matrix:\n  weather:\n  - ClearNoon\n  - ClearMoon", "line 5: matrix.weather[1]"),
    (BUILTIN + "matrix: {duration: [5, 0.01]}", "with duration 0.01"),
    (BUILTIN + "matrix: {tick_hz: [20, 5]}", "no sensor can be faster than the tick"),
    (BUILTIN + "matrix: {timing: [fixed, follow]}", "no follow timing"),
    (BUILTIN + "scenario: {seed: 1}\nmatrix: {seed: [2]}", "also set under scenario"),
    (BUILTIN + f"matrix: {{seed: {[*range(200)]}, walkers: {[*range(101)]}}}", "20,200 runs"),
    ("matrix: " + "[" * 20 + "]" * 20, "more than 16 levels"),
    (ALIASES, "more than 50,000 values"),
    ("#" * (1 << 20) + "\n", "over the limit of 1 MiB"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_file_is_refused_before_any_work(tmp_path, text, message):
    file = tmp_path / "campaign.yaml"
    file.write_text(text)
    result = CliRunner().invoke(main, ["campaign", str(file), "-o", str(tmp_path / "out")])
    assert result.exit_code == 2, result.output
    assert message in result.output and str(file) in result.output
    assert not (tmp_path / "out").exists()


def test_ten_thousand_runs_are_planned_each_with_its_own_name_and_rig(tmp_path):
    matrix = {"map": ["A", "B"], "weather": ["ClearNoon", {"wetness": 9}], "seed": [*range(2500)]}
    plan = Plan(write_campaign(tmp_path, servers=["a"], scenario={"duration": 2}, matrix=matrix))
    assert len({run.name for run in plan.runs}) == 10_000
    assert plan.runs[0].name == "00001_A_ClearNoon_seed0"
    last = plan.rig(plan.runs[-1]).scenario
    assert (last.map, last.weather, last.seed, last.duration) == ("B", {"wetness": 9}, 2499, 2)
    assert last.id == "10000_B_weather2_seed2499"


def test_each_run_has_its_own_rig_and_places(tmp_path):
    def plan():
        return Plan(write_campaign(tmp_path, rig=None, servers=["a"], matrix=matrix))

    write_rig(tmp_path / "roof.yaml", sensor("lidar"), map="Town05")
    places = {"spawn_point": [3, {"x": 1, "y": 2}], "route": [[[1, 2], [3, 4]]]}
    matrix = {"rig": ["kitti", "roof.yaml"], **places}
    before = plan()
    assert [run.name for run in before.runs][1:3] == [
        "00002_kitti_spawn_point2_route1",
        "00003_roof_spawn_point3_route1",
    ]
    kitti, roof = before.rig(before.runs[0]), before.rig(before.runs[-1])
    assert len(kitti.sensors) > len(roof.sensors) == 1
    assert (roof.scenario.spawn_point.y, list(roof.scenario.route[1])) == (2, [3, 4])
    assert (
        before.setting(before.runs[-1], "map") == "Town05" != before.setting(before.runs[0], "map")
    )
    assert before.fingerprint == plan().fingerprint
    write_rig(tmp_path / "roof.yaml", sensor("lidar"), map="Town03")
    assert before.fingerprint != plan().fingerprint


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"matrix": {"seed": [1, 2], "map": ["checkerboard"]}}, []),
        ({"scenario": {"weather": "ClearNoon"}}, ["weather."]),
        ({"matrix": {"map": ["checkerboard", "Town03"]}}, ["map, so runs will look alike."]),
    ],
)
def test_keys_that_the_built_in_simulator_ignores_are_named(tmp_path, keys, said):
    warnings = Plan(write_campaign(tmp_path, **keys)).warnings
    assert [note.sentence.partition("ignores ")[2] for note in warnings] == said


def test_a_map_name_stays_text(tmp_path):
    maps = ["../../up", "$(true); a", "a\nb", "x" * 500, "010", "東京"]
    file = write_campaign(tmp_path, servers=["a"], matrix={"map": maps})
    result = CliRunner().invoke(main, ["campaign", str(file), "--dry-run", "--json"])
    runs = json.loads(result.output)["runs"]
    assert [run["values"]["map"] for run in runs] == maps
    assert runs[-1]["name"] == "00006_map6"
    assert all(run["name"].replace("_", "").isalnum() and len(run["name"]) <= 100 for run in runs)


def test_a_dry_run_lists_the_values_and_fails_without_dask(tmp_path, monkeypatch):
    monkeypatch.setattr("carla_sync.cli.campaign.find_spec", lambda name: None)
    file = write_campaign(tmp_path, servers=["a"], matrix={"seed": [4, 7]})
    result = CliRunner().invoke(main, ["campaign", str(file), "--dry-run"])
    assert "2 runs" in result.output and "seed=7" in result.output
    assert result.exit_code == 1 and "Campaigns need dask" in result.output


def test_only_what_shapes_the_data_tells_campaigns_apart(tmp_path):
    def fingerprint(**keys):
        keys = {"servers": ["a"], "matrix": {"seed": [1, 2]}} | keys
        return Plan(write_campaign(tmp_path, **keys)).fingerprint

    assert (
        fingerprint() == fingerprint(servers=["b", "c"]) == fingerprint(matrix={"seed": ["1", 2.0]})
    )
    assert fingerprint() == fingerprint(scenario={"timeout_s": 90})
    others = [{"matrix": {"seed": [1, 3]}}, {"scenario": {"walkers": 1}}, {"rig": "kitti"}]
    assert fingerprint() not in [fingerprint(**keys) for keys in others]
