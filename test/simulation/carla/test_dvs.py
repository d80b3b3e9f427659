"""The DVS camera, through the official client."""

import numpy as np
import pytest

from simulation.carla.runs import WARM_UP, empty_town, straight
from support.recordings import cloud, stamp
from support.rigs import sensor

SMALL = {"image_size_x": 48, "image_size_y": 32, "positive_threshold": 0.2}


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_each_report_is_recorded_with_its_own_tick_and_silence_holds_nothing_up(
    serve, collect, release
):
    """The car drives for the run's first three ticks, and again for its last two."""
    server = serve(release, empty_town(straight(0, 33, 0)))
    episode, advance = server.episode, server.episode.advance
    moving = [WARM_UP + n for n in (1, 2, 3, 9, 10)]

    def move_and_advance():
        speed_m_s = 20 * (episode.ticks + 1 in moving)
        for ego in (a for a in episode.actors.values() if a.name.startswith("vehicle.")):
            ego.steer(episode.time_s, speed_m_s, 0.3)
        advance()

    episode.advance = move_and_advance
    run = collect(server, sensor("imu"), sensor("dvs", SMALL), autopilot=False)
    messages, (camera,) = run.complete()["dvs/events"], run.spawned("sensor.camera.dvs")
    assert [run.tick_of(stamp(message)) for message in messages] == moving
    assert camera.attributes["positive_threshold"] == pytest.approx(0.2)
    for message, sent in zip(messages, camera.events, strict=True):
        assert np.array(cloud(message).tolist()) == pytest.approx(np.array(sent), abs=0.1, rel=1e-7)
    assert run.bag.stamps("dvs/image") == run.bag.stamps("dvs/events")
