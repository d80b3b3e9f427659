from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from carla_sync.campaign.roster import MAX_ATTEMPTS, Roster


def anywhere(_run, _server):
    return True


def test_a_failed_run_waits_for_another_server():
    roster = Roster(["1", "2"], "ab", anywhere)
    assert roster.assign() == [("1", "a"), ("2", "b")]
    roster.failed("1", "a")
    assert roster.assign() == []
    roster.succeeded("2", "b")
    assert roster.assign() == [("1", "b")]


def test_a_server_that_fails_what_others_finish_is_named():
    roster, named = Roster("123456", "ab", anywhere), []
    while pairs := roster.assign():
        for run, server in pairs:
            if server == "a":
                roster.failed(run, server)
            else:
                named += roster.succeeded(run, server)
    assert set(named) == {"a"}


def test_a_run_goes_only_to_a_server_with_its_map():
    roster = Roster("12", "ab", lambda run, server: run == "2" or server == "b")
    assert roster.assign() == [("2", "a"), ("1", "b")]


@given(st.data())
def test_whatever_fails_no_server_has_two_runs_and_no_run_is_forgotten(data):
    roster, alive = Roster("12345", "abc", anywhere), set("abc")
    running, attempts, done = {}, Counter(), set()
    while True:
        for run, server in roster.assign():
            assert server in alive and server not in running
            assert run not in done and run not in running.values()
            running[server] = run
            attempts[run] += 1
        if not running:
            break
        server = data.draw(st.sampled_from(sorted(running)))
        run, ending = running.pop(server), data.draw(st.sampled_from(["done", "failed", "dead"]))
        if ending == "done":
            roster.succeeded(run, server)
            done.add(run)
        else:
            roster.failed(run, server)
        if ending == "dead":
            roster.set_aside(server)
            alive.remove(server)
    assert max(attempts.values()) <= MAX_ATTEMPTS
    assert not alive or all(run in done or attempts[run] == MAX_ATTEMPTS for run in "12345")
