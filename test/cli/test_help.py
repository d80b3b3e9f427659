"""Every command's help page has a whole summary, working examples and described options."""

import re
import shlex

import click
import pytest

from carla_sync.cli.main import main
from support.foreign_bags import run


def commands(command=main, words=()):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*words, name))


COMMANDS = dict(commands())
each_command = pytest.mark.parametrize("words", COMMANDS, ids=" ".join)


def parsed(arguments):
    """Parses a command line without running it, and returns the command's words."""
    words = max((w for w in COMMANDS if tuple(arguments[: len(w)]) == w), key=len)
    assert not isinstance(COMMANDS[words], click.Group)
    COMMANDS[words].make_context("carla-sync", arguments[len(words) :])
    return words


@each_command
def test_the_summary_is_one_whole_line_of_the_list_of_commands(words):
    summary = COMMANDS[words].help.split("\n\n")[0]
    assert re.fullmatch(r"[A-Z].+\.", summary)
    if words:
        lines = run(*words[:-1], "--help").splitlines()
        assert [words[-1], summary] in [line.split(maxsplit=1) for line in lines]


@each_command
def test_the_printed_examples_parse(words):
    _, examples = re.split(r"\nExamples?:\n", run(*words, "--help"))
    assert examples
    for line in examples.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "carla-sync" and parsed(arguments)[: len(words)] == words


@each_command
def test_each_option_is_a_sentence_with_its_unit_and_default(words):
    units = {"S": "second", "METRES": "metre", "HZ": "per second", "TOPIC=SECONDS": "second"}
    for option in COMMANDS[words].params:
        if not isinstance(option, click.Option):
            continue
        sentence, _, default = option.help.partition("  [default: ")
        assert re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", sentence), option.name
        assert units.get(option.metavar, "") in sentence, option.name
        has_value = isinstance(option.default, str | int | float) and not option.is_flag
        if has_value or option.secondary_opts:
            assert default or option.show_default, option.name


@pytest.mark.parametrize(
    "words", [w for w, c in COMMANDS.items() if "trust" in [p.name for p in c.params]], ids=" ".join
)
def test_the_rarely_used_options_are_listed_apart(words):
    own, matching, rare = re.split(r"\n(?:Choosing|Rarely) .*:\n", run(*words, "--help"))
    assert "--help" in own and "--threshold-ms" in matching
    for flag in ("--trust", "--base-frame", "--lidar-up", "--receive-time"):
        assert flag in rare and flag not in own + matching
