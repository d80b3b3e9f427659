import re
import shlex

import click
import pytest

from carla_sync.cli.main import main
from support.manual import PAGES, ROOT


def options_of(command):
    own = {name for one in command.params for name in (*one.opts, *one.secondary_opts)}
    return own.union(*map(options_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_command_and_its_options_exist(page):
    for line in re.findall(r"(?:^|`)carla-sync ([^`\n]+)", page.read_text(), re.MULTILINE):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and words:
            command = command.commands[words.pop(0)]
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= options_of(command), line


def test_each_option_that_the_text_names_exists():
    of_other_programs = {"--ros2", "--remap", "--clock", "--compression-mode", "--help"}
    of_other_programs |= {"--wait-for-all-acked"}
    named = {
        option for page in PAGES for option in re.findall(r"`(--[\w-]*\w)[ `]", page.read_text())
    }
    assert named - of_other_programs <= options_of(main)
