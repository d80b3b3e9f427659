"""Decides which run each server takes next, and when to give up on a run or a server."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

MAX_ATTEMPTS = 3
MAX_FAILURES_IN_A_ROW = 3


class Dispatcher:
    """Assigns waiting runs to idle servers, and retries the runs that fail."""

    def __init__(
        self, runs: Iterable[str], servers: Iterable[str], suits: Callable[[str, str], bool]
    ) -> None:
        """Takes the names of the runs and servers, and `suits(run, server)`, which says whether a
        server can record a run."""
        self._waiting = deque(runs)
        self._servers = list(servers)
        self._suits = suits
        self._busy: set[str] = set()
        self._failed_on: defaultdict[str, list[str]] = defaultdict(list)
        self._failures_in_a_row: Counter[str] = Counter()

    def assign(self) -> list[tuple[str, str]]:
        """Assigns a run to each idle server that can take one, and returns the (run, server)
        pairs."""
        pairs = []
        for server in self._servers:
            if server in self._busy:
                continue
            if run := next((run for run in self._waiting if self._may_take(run, server)), None):
                self._waiting.remove(run)
                self._busy.add(server)
                pairs.append((run, server))
        return pairs

    def succeeded(self, run: str, server: str) -> list[str]:
        """Marks a run as finished. Returns the servers that look faulty, because they have failed
        MAX_FAILURES_IN_A_ROW runs in a row that were later finished."""
        self._busy.remove(server)
        self._failures_in_a_row.update(set(self._failed_on.pop(run, ())))
        self._failures_in_a_row[server] = 0
        return [
            other
            for other in self._servers
            if self._failures_in_a_row[other] >= MAX_FAILURES_IN_A_ROW
        ]

    def failed(self, run: str, server: str) -> None:
        self._busy.remove(server)
        self._failed_on[run].append(server)
        if len(self._failed_on[run]) < MAX_ATTEMPTS:
            self._waiting.appendleft(run)

    def set_aside(self, server: str) -> None:
        """Stops assigning runs to a server."""
        self._servers = [other for other in self._servers if other != server]

    def _may_take(self, run: str, server: str) -> bool:
        """Says whether a server may take a run. A failed run is retried only on the servers on
        which it has failed least often."""
        if not self._suits(run, server):
            return False
        count = self._failed_on.get(run, []).count
        others = (other for other in self._servers if self._suits(run, other))
        return not count(server) or count(server) == min(map(count, others))
