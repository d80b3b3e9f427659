"""The bridge node, with its CARLA back end in the official client's own Python.

The client exists only for x86-64 and Python 3.10, so on other machines no process can hold both it
and rclpy. Run as `serve`, this file is the other end, and answers the Simulator protocol's calls.
"""

import os
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

# The functions in the answers to these calls, which must run at the client's end.
LAZY = {"start": ("ego_physics", "scenery"), "tick": ("measure", "actors", "actor_list")}


def serve(port):
    from carla_sync.simulation.carla.simulator import CarlaSimulator

    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    simulator, name = CarlaSimulator("127.0.0.1", int(port), threading.Event()), ""
    owners = {}
    while name != "close":
        name, *arguments = pickle.load(requests)
        answer = getattr(owners.get(name, simulator), name)(*arguments)
        if name in LAZY:
            owners |= dict.fromkeys(LAZY[name], answer)
            answer = replace(answer, **dict.fromkeys(LAZY[name]))
        answers.write(_Portable.dumps(answer))
        answers.flush()


class _Portable(pickle.Pickler):
    """The two ends may have NumPy 1 and 2, whose pickles name different modules."""

    @classmethod
    def dumps(cls, value):
        import io

        cls(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def reducer_override(self, value):
        import numpy as np

        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype, bytearray(value.tobytes()))
        return (
            (type(value.item()), (value.item(),))
            if isinstance(value, np.generic)
            else NotImplemented
        )


class Remote:
    def __init__(self, port):
        client = Path(os.environ["CARLA_SYNC_CLIENTS"], "0.9.16")
        environment = {"PATH": os.environ["PATH"], "HOME": Path.cwd(), "PYTHONPATH": client}
        self._process = subprocess.Popen(
            [os.environ["CARLA_SYNC_CLIENT_PYTHON"], __file__, "serve", str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: str(value) for name, value in environment.items()},
        )
        self.start, self.tick = partial(self._with_lazy, "start"), partial(self._with_lazy, "tick")
        self.close = partial(self._call, "close")

    def _with_lazy(self, name, *arguments):
        functions = {one: partial(self._call, one) for one in LAZY[name]}
        return replace(self._call(name, *arguments), **functions)

    def _call(self, *request):
        self._process.stdin.write(_Portable.dumps(request))
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


if sys.argv[1] == "serve":
    serve(sys.argv[2])
else:
    from carla_sync.nodes.base import run_node
    from carla_sync.nodes.bridge.node import BridgeNode
    from carla_sync.runtime import stop_on_signals

    class Bridge(BridgeNode):
        def run(self):
            self.simulator = Remote(self.get_parameter("port").value)
            super().run()

    run_node(Bridge, stop_on_signals())
