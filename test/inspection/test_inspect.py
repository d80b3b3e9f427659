"""Inspect's figures, findings, comparison and page."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from support import rigs
from support.data import public_data
from support.foreign_bags import (
    CAMERA,
    FORMATS,
    LIDAR,
    MS,
    T0,
    S,
    drive,
    inspected,
    messages,
    ring,
    run,
    steady,
    write_bag,
)


def only_finding(tmp_path, records):
    (finding,) = inspected(write_bag(tmp_path, records))["findings"]
    return finding


def sweeps(clouds, **options):
    times_ns = steady(10, len(clouds) / 10)[0]
    return [
        (LIDAR, t, messages().cloud(t, c, **options)) for t, c in zip(times_ns, clouds, strict=True)
    ]


@pytest.mark.parametrize("storage", FORMATS)
def test_a_clean_bag_raises_no_alarm(tmp_path, storage):
    rng, streams = np.random.default_rng(0), {}
    for topic, hz, latency_ms in ((LIDAR, 10, 110), (CAMERA, 25, 40), ("/imu", 50, 20)):
        stamps_ns, receive_ns = steady(hz, 20, latency_ms=latency_ms)
        streams[topic] = [
            t + rng.normal(0, 2 * MS, len(t)).astype(int) for t in (stamps_ns, receive_ns)
        ]
    report = inspected(write_bag(tmp_path, drive(streams, storage), storage))
    camera = report["topics"][CAMERA]
    assert report["findings"] == [] and (camera["count"], camera["missing"]) == (500, 0)
    assert camera["rate_hz"] == pytest.approx(25, rel=1e-3)
    assert camera["jitter_ms"] == pytest.approx(2 * 2**0.5, rel=0.15)
    assert camera["latency_ms"]["median"] == pytest.approx(40, abs=1)
    assert 20 < report["suggested_threshold_ms"] < 30


@pytest.mark.parametrize("shifted", [LIDAR, CAMERA])
@pytest.mark.parametrize(
    ("clock_s", "cause"),
    [(37, "tai-utc"), (-37, "tai-utc"), (90 - T0 // S, "boot-clock"), (-(10**8), "unsynchronised")],
)
def test_a_clock_that_is_off_is_named(tmp_path, shifted, clock_s, cause):
    streams = {LIDAR: steady(10, 2), CAMERA: steady(10, 2)}
    finding = only_finding(tmp_path, drive(streams | {shifted: steady(10, 2, 0, clock_s * S)}))
    assert (finding["code"], finding["topic"], finding["cause"]) == ("clock-offset", shifted, cause)
    assert finding["offset_s"] == pytest.approx(clock_s, abs=1e-3)
    assert f"--offset {shifted}={-clock_s}." in finding["message"]


@pytest.mark.parametrize("received", ["at true time", "after the stamp", "as stamped"])
def test_a_camera_drifting_from_2_to_35_ms_in_four_hours(tmp_path, received):
    rng, true_ns = np.random.default_rng(0), T0 + np.arange(0, 4 * 3600, 10) * S
    error_ns = np.linspace(2 * MS, 35 * MS, len(true_ns)) + rng.normal(0, 2 * MS, len(true_ns))
    streams = {LIDAR: (true_ns,) * 2, CAMERA: (true_ns + error_ns.astype(int),) * 2}
    if received != "as stamped":
        for topic, (stamps_ns, _) in streams.items():
            sent_ns = true_ns if received == "at true time" else stamps_ns
            streams[topic] = stamps_ns, sent_ns + rng.integers(40 * MS, 50 * MS, len(true_ns))
    finding = only_finding(tmp_path, drive(streams))
    assert (finding["code"], finding["topic"]) == ("clock-drift", CAMERA)
    assert finding["ppm"] == pytest.approx(33e3 / (4 * 3600), rel=0.1)


@pytest.mark.parametrize(
    ("code", "spoil", "figures"),
    [
        ("zero-stamps", lambda t: t * 0, {"severity": "error"}),
        (
            "zero-stamps",
            lambda t: t * (np.arange(60) % 20 > 0),
            {"severity": "warning", "count": 3},
        ),
        ("constant-stamps", lambda t: t * 0 + T0, {}),
        ("constant-stamps", lambda t: t // S * S, {}),
        ("stamp-unit", lambda t: t // 1000, {}),
        ("stamp-unit", lambda t: (t - T0 + S) * 1000, {}),
        ("stamp-unit", lambda t: t // S * S + t % S // 1000, {}),
        ("time-jump", lambda t: t - (np.arange(60) >= 40) * 2 * S, {"step_s": -2, "at_s": 4}),
        ("time-jump", lambda t: t + (np.arange(60) >= 40) * S // 2, {"step_s": 0.5, "at_s": 4}),
    ],
)
def test_bad_stamps_give_one_finding(tmp_path, code, spoil, figures):
    stamps_ns, receive_ns = steady(10, 6)
    finding = only_finding(
        tmp_path, drive({LIDAR: steady(10, 6), CAMERA: (spoil(stamps_ns), receive_ns)})
    )
    assert ({"code": code, "topic": CAMERA} | figures).items() <= finding.items()


def test_a_free_running_camera_is_not_drift(tmp_path):
    lidar_ns = T0 + np.arange(300) * S
    camera_ns = T0 + np.arange(300) * (S + 100_000)
    bag = write_bag(tmp_path, drive({LIDAR: (lidar_ns,) * 2, CAMERA: (camera_ns,) * 2}))
    assert inspected(bag)["findings"] == []


def test_gaps_count_the_missing_messages(tmp_path):
    camera = [np.delete(times, [5, 20, 21, 22, *range(40, 70)]) for times in steady(20, 6)]
    finding = only_finding(tmp_path, drive({LIDAR: steady(10, 6), CAMERA: camera}))
    assert (finding["code"], finding["count"]) == ("gaps", 34)


def test_invalid_points_are_counted_and_declared_misses_are_not(tmp_path):
    points = ring(200)
    points["x"][:3], points["z"][3:5], points["intensity"][5] = np.nan, [np.inf, 1e30], 7
    report = inspected(write_bag(tmp_path / "a", sweeps([points] * 4)))
    (finding,), lidar = report["findings"], report["topics"][LIDAR]
    assert (finding["code"], finding["count"]) == ("invalid-points", 20)
    assert lidar["values"]["x"]["finite_share"] == 197 / 200
    assert (lidar["values"]["intensity"]["max"], lidar["points"]["mean"]) == (7, 200)

    organised = ring(200).reshape(2, 100)
    organised[0, :9] = (np.nan,) * 4
    assert (
        inspected(write_bag(tmp_path / "b", sweeps([organised] * 4, dense=False)))["findings"] == []
    )


@pytest.mark.parametrize("size", [0, 50])
def test_clouds_that_are_all_empty_are_an_error(tmp_path, size):
    blank = np.zeros(size, ring(1).dtype)
    finding = only_finding(tmp_path / "a", sweeps([blank] * 4))
    assert (finding["code"], finding["severity"], finding["count"]) == ("empty-clouds", "error", 4)
    assert inspected(write_bag(tmp_path / "b", sweeps([blank, ring(50)])))["findings"] == []


@pytest.mark.parametrize(
    ("arcs", "is_partial"),
    [
        ([(0, 180), (180, 180)] * 3, True),
        ([(0, 72), (72, 72), (144, 72), (216, 72), (288, 72)], True),
        ([(180, 180)] * 4, True),
        ([(0, 360), (0, 360), (0, 100), (0, 360)], True),
        ([(-60, 120)] * 4, False),
        ([(-90, 180)] * 4, False),
        ([(300, 60), (0, 360), (0, 360)], False),
    ],
)
def test_part_sweeps_are_told_from_a_narrow_sensor(tmp_path, arcs, is_partial):
    report = inspected(write_bag(tmp_path, sweeps([ring(500, *arc) for arc in arcs])))
    assert [finding["code"] for finding in report["findings"]] == ["partial-sweep"] * is_partial


def test_part_sweeps_that_a_rig_asked_for_are_no_alarm(tmp_path):
    run("collect", "legacy_bev", "--simulator", "builtin", "--duration", 0.3, "-o", tmp_path)
    (finding,) = inspected(tmp_path)["findings"]
    assert (finding["code"], finding["severity"]) == ("partial-sweep", "info")


def test_constant_point_times_and_an_imu_in_g(tmp_path):
    assert (
        only_finding(tmp_path / "a", sweeps([ring(9, extra=[("t", "u4")])]))["code"]
        == "point-times"
    )
    resting = [("/imu", t, messages().imu(t, (0.02, 0, 0.99))) for t in steady(100, 1)[0]]
    assert only_finding(tmp_path / "b", resting)["code"] == "imu-unit"


def test_the_ouster_imu_is_on_a_boot_clock():
    (finding,) = inspected(public_data("bags/ouster_os1_ros1_profile.mcap"))["findings"]
    assert (finding["topic"], finding["cause"]) == ("/os1_cloud_node/imu", "boot-clock")
    assert finding["offset_s"] == pytest.approx(1622 - 1588075038, abs=2)


def test_against_shows_what_differs_between_two_bags(tmp_path):
    for name, channels in (("a", 16), ("b", 32)):
        sensors = rigs.sensor("lidar", {"channels": channels}, id=name), rigs.sensor("semantic")
        rig = rigs.write_rig(tmp_path / f"{name}.yaml", *sensors, duration=0.3)
        run("collect", rig, "--simulator", "builtin", "-o", tmp_path / name)
    comparison = inspected(tmp_path / "a", "--against", tmp_path / "b")["against"]["comparison"]
    pairs = {pair["topic"].split("/")[3]: pair for pair in comparison}
    lidar, semantic = (
        {m.pop("measure"): m for m in pairs[n]["measures"]} for n in ("a", "semantic")
    )
    assert pairs["a"]["other_topic"] == "/carla/ego_vehicle/b"
    assert lidar["channels"] == {"this": 16, "other": 32, "differs": True}
    assert lidar["rate (Hz)"] == {"this": 10, "other": 10, "differs": False}
    shares = [m["this"] for name, m in semantic.items() if name.startswith("share")]
    assert sum(shares) == pytest.approx(1, abs=1e-4)
    assert not any(measure["differs"] for measure in semantic.values())
    assert "differs" in run("inspect", tmp_path / "a", "--against", tmp_path / "b")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\bad{$", "_camera", "/相机"]
    streams = dict.fromkeys([LIDAR, *names], steady(10, 3)) | {names[0]: steady(10, 3, 0, 37 * S)}
    bag, path = write_bag(tmp_path, drive(streams)), tmp_path / "report.html"
    run("inspect", bag, "--html", path, "--against", bag, code=1)
    page = Page(path.read_text(encoding="utf-8"))
    assert "script" not in page.tags and all(name in page.text for name in names)
    timeline, _, drift = (
        "".join(ElementTree.fromstring(base64.b64decode(source.partition("base64,")[2])).itertext())
        for source in page.sources
    )
    assert all(name in timeline and name in drift for name in names)
    assert "never overwritten" in run("inspect", bag, "--html", path, code=2)


def test_an_empty_bag_is_an_error_and_still_gets_a_page(tmp_path):
    run("inspect", write_bag(tmp_path, []), "--html", tmp_path / "report.html", code=1)
    assert "no messages" in (tmp_path / "report.html").read_text(encoding="utf-8")
