"""ROS 2 commands as a user's shell runs them."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.processes import wait_until

PROGRAMS = Path(__file__).parents[1] / "nodes" / "programs"


def launch(file="collect", **arguments):
    given = {"simulator": "builtin"} | arguments if file == "collect" else arguments
    return [
        "ros2",
        "launch",
        "carla_sync",
        f"{file}.launch.py",
        *(f"{k}:={v}" for k, v in given.items()),
    ]


def node(name, **parameters):
    settings = [word for key, value in parameters.items() for word in ("-p", f"{key}:={value}")]
    return ["ros2", "run", "carla_sync", f"{name}_node", "--ros-args", *settings]


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


class Started:
    def __init__(self, arguments, output_path, folder):
        self._output_path = output_path
        with output_path.open("w") as output:
            self.process = subprocess.Popen(
                [str(argument) for argument in arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
                # A shell's background job would inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._output_path.read_text()

    def wait(self, timeout_s=120):
        """The exit code, once the command and all that it started have ended."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        code = self.process.poll()
        assert code is not None, f"It is still running:\n{self.output}"
        wait_until(lambda: not self._group(), timeout_s)
        assert "Traceback" not in self.output, self.output
        return code

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self

    def wait_for(self, text):
        wait_until(lambda: text in self.output)

    def result(self):
        """The JSON document that a test program prints last."""
        return json.loads(re.findall(r"^RESULT (.*)", self.succeeds().output, re.MULTILINE)[-1])

    def pid_of(self, node):
        return int(
            re.search(rf"\[{node}_node-\d+\]: process started with pid \[(\d+)", self.output)[1]
        )

    def press_ctrl_c(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        group = self._group()
        segments = {
            name
            for pid in group
            for name in re.findall(r"/dev/shm/fast\w+", _read(f"/proc/{pid}/maps"))
            if "port" not in name
        }
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not self._group())
        for name in segments:  # Fast DDS cannot clean up after a kill
            Path(name).unlink(missing_ok=True)

    def _group(self):
        """Lists the live processes of the command's process group."""
        members = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
            with suppress(ProcessLookupError):
                if os.getpgid(int(pid)) == self.process.pid:
                    members.append(pid)
        states = {pid: _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:1] for pid in members}
        return [pid for pid, state in states.items() if state not in ([], ["Z"])]


def _read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""
