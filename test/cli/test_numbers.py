"""Every option that takes a number refuses one that is huge or is no number."""

import click
import pytest

from carla_sync.api import BadInputError, Matching
from carla_sync.cli.main import main
from support.foreign_bags import run
from support.streets import Recording

BAD = [
    "nan",
    "inf",
    "-inf",
    "1e400",
    "1e30",
    str(10**30),
    str(-(10**30)),
    "1e999999999",
    "9" * 5000,
]
# By an option's metavar, how a number is written in it.
FORMS = {
    **dict.fromkeys(["N", "S", "METRES", "SHARE"], "{}"),
    "TOPIC=SECONDS": "points={}",
    "7x5": "{}x5",
    "0.85x0.61": "{}x1",
}
# What a command needs beside its source and its output. None of them may look for a server.
NEEDS = {
    "collect": ["--simulator", "builtin"],
    "smoke-test": ["--simulator", "builtin"],
    "camera": ["--board", "7x5"],
    "board": ["--board", "7x5", "--square", "0.05"],
    "lidar": ["--lidar", "a", "--to", "b"],
    "evaluate": ["--detections", "/detections"],
}


def numeric_options(group, path=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from numeric_options(command, (*path, name))
        for option in command.params:
            is_number = isinstance(
                option.type, click.types.IntParamType | click.types.FloatParamType
            )
            if form := "{}" if is_number else FORMS.get(option.metavar):
                words = *path, name
                yield pytest.param(
                    words, command, option.opts[0], form, id=f"{name}{option.opts[0]}"
                )


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    return Recording().sense().write(tmp_path_factory.mktemp("numbers"))


@pytest.mark.parametrize(("words", "command", "flag", "form"), list(numeric_options(main)))
def test_a_huge_number_is_refused(bag, tmp_path, words, command, flag, form):
    arguments = [bag for p in command.params if isinstance(p, click.Argument) and p.required]
    arguments += NEEDS.get(words[-1], [])
    if any("-o" in option.opts for option in command.params):
        arguments += ["-o", tmp_path / "out"]
    if words == ("view",):
        arguments += ["--video", tmp_path / "out.mp4"]
    if words == ("export",):
        arguments += ["--format", "bev" if "bev" in flag else "yolo"]
    for number in BAD:
        said = run(*words, *arguments, f"{flag}={form.format(number)}", code=2)
        assert any(word in said for word in (flag, flag[2:], "grid")), (number, said)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["every", "threshold_ns", "start_ns", "end_ns", "offsets_ns"])
def test_the_api_refuses_a_huge_number_too(name):
    with pytest.raises(BadInputError, match=name):
        Matching(**{name: {"points": -(10**30)} if name == "offsets_ns" else 10**30})
