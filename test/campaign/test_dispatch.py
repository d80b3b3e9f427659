from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from carla_sync.campaign.dispatch import MAX_ATTEMPTS, Dispatcher


def anywhere(_run, _server):
    return True


def test_a_failed_run_waits_for_another_server():
    dispatcher = Dispatcher(["1", "2"], "ab", anywhere)
    assert dispatcher.assign() == [("1", "a"), ("2", "b")]
    dispatcher.failed("1", "a")
    assert dispatcher.assign() == []
    dispatcher.succeeded("2", "b")
    assert dispatcher.assign() == [("1", "b")]


def test_a_server_that_fails_what_others_finish_is_named():
    dispatcher, named = Dispatcher("123456", "ab", anywhere), []
    while pairs := dispatcher.assign():
        for run, server in pairs:
            if server == "a":
                dispatcher.failed(run, server)
            else:
                named += dispatcher.succeeded(run, server)
    assert set(named) == {"a"}


def test_a_run_goes_only_to_a_server_with_its_map():
    dispatcher = Dispatcher("12", "ab", lambda run, server: run == "2" or server == "b")
    assert dispatcher.assign() == [("2", "a"), ("1", "b")]


@given(st.data())
def test_whatever_fails_no_server_has_two_runs_and_no_run_is_forgotten(data):
    dispatcher, alive = Dispatcher("12345", "abc", anywhere), set("abc")
    running, attempts, done = {}, Counter(), set()
    while True:
        for run, server in dispatcher.assign():
            assert server in alive and server not in running
            assert run not in done and run not in running.values()
            running[server] = run
            attempts[run] += 1
        if not running:
            break
        server = data.draw(st.sampled_from(sorted(running)))
        run, ending = running.pop(server), data.draw(st.sampled_from(["done", "failed", "dead"]))
        if ending == "done":
            dispatcher.succeeded(run, server)
            done.add(run)
        else:
            dispatcher.failed(run, server)
        if ending == "dead":
            dispatcher.set_aside(server)
            alive.remove(server)
    assert max(attempts.values()) <= MAX_ATTEMPTS
    assert not alive or all(run in done or attempts[run] == MAX_ATTEMPTS for run in "12345")
