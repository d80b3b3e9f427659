import random

import pytest

from carla_sync.recording.plan import (
    MAX_LAG_NS,
    PlannedTopic,
    RunPlan,
    StoragePlan,
    SyncPlan,
)
from carla_sync.recording.sidecar import RunSetup
from carla_sync.recording.tick_order import TickOrder

TICK_NS = 50_000_000
EVERY_TICKS = {"/tf": 1, "/lidar": 2, "/camera": 3, "/slow": 20}


@pytest.mark.parametrize("seed", range(20))
def test_any_arrival_within_the_lag_gives_the_order_of_sending(seed):
    topics = [PlannedTopic(name="/static", type="", latched=True)]
    topics += [PlannedTopic(name=name, type="", rate_hz=20 / n) for name, n in EVERY_TICKS.items()]
    sync = SyncPlan(reference="/lidar", others=[], optional=[], threshold_ns=0)
    plan = RunPlan(topics=topics, sync=sync, storage=StoragePlan(), about=RunSetup(simulator=None))
    sent = [(TICK_NS, "/static")]
    sent += [(n * TICK_NS, t) for n in range(1, 100) for t, k in EVERY_TICKS.items() if n % k == 0]
    rng, latest_ns, arrivals = random.Random(seed), {}, []
    for time_ns, topic in sent:
        latest_ns[topic] = max(time_ns + rng.randrange(MAX_LAG_NS), latest_ns.get(topic, 0) + 1)
        arrivals.append((latest_ns[topic], time_ns, topic))
    order, written, most_held = TickOrder(plan), [], 0
    for count, (_, time_ns, topic) in enumerate(sorted(arrivals), 1):
        order.add(topic, time_ns, topic)
        written += order.release()
        most_held = max(most_held, count - len(written))
    assert [*written, *order.release(everything=True)] == sent
    assert most_held <= 7 + 4 + 3 + 2  # seven ticks of each topic
