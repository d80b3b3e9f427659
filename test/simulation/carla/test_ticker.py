import threading
from types import SimpleNamespace

import pytest

from carla_sync.simulation.carla import ticker


def test_a_job_whose_tick_ends_too_late_goes_no_further(monkeypatch):
    monkeypatch.setattr(ticker, "_MARGIN_S", 0)
    answer, steps, thread = threading.Event(), [], ticker.Ticker()
    client = SimpleNamespace(set_timeout=lambda _: None)
    world = SimpleNamespace(tick=lambda _: (steps.append("tick"), answer.wait(60)))

    def job():
        thread.tick(client, world, 0.01)
        steps.append("after the tick")

    first, _ = thread.submit(job), thread.submit(job)
    with pytest.raises(RuntimeError, match=r"no answer within 0\.01 s"):
        thread.result(first)
    thread.close()
    assert thread.is_ticking
    answer.set()
    assert isinstance(first.exception(60), RuntimeError)
    thread.close()
    assert steps == ["tick"]
    assert not thread.is_ticking
