"""Runs one campaign job in its own process, because a CARLA client cannot outlive its server and
can abort the process that it is in.

It reads the job as a line of JSON and replies with another. It stops early when its standard input
closes, as it does when whoever started it is killed.
"""

import json
import logging
import os
import sys
import threading

from carla_sync.runtime import stop_on_signals, tune_for_large_buffers


def main() -> None:
    tune_for_large_buffers()
    logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)
    stop = stop_on_signals()
    line = sys.stdin.readline()
    # The client prints on standard output, which belongs in the log.
    replies = os.dup(1)
    os.dup2(2, 1)

    def watch() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=watch, daemon=True).start()
    from carla_sync.campaign.jobs import perform  # imports NumPy

    reply = perform(line, stop)
    os.write(replies, f"\n{json.dumps(reply.document())}\n".encode())
    if reply.error:
        sys.exit(f"Error: {reply.error}")


if __name__ == "__main__":
    main()
