"""Lays out the help pages, with the options in sections and examples at the end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import click


class SectionOption(click.Option):
    """An option that the help page lists under a heading of its own."""

    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class Command(click.Command):
    """A command whose help page groups its options and ends with examples."""

    def __init__(self, *arguments: Any, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                section = option.section if isinstance(option, SectionOption) else "Options"
                sections[section].append((record[0], _description(option)))
        for section, rows in sorted(sections.items(), key=lambda s: (s[0] != "Options", s[0])):
            with formatter.section(section):
                formatter.write_dl(rows, col_max=24)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            for example in self.examples:
                formatter.write(f"  {example}\n")  # A wrapped line could not be pasted.


class Group(Command, click.Group):
    """A command whose help page also lists its subcommands."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        self.format_commands(ctx, formatter)


def command(*examples: str) -> Callable[[Callable[..., None]], click.Command]:
    """Returns a decorator that makes a function into a command whose help page ends with these
    examples."""
    return click.command(cls=Command, examples=examples)


def _description(option: click.Option) -> str:
    """Returns an option's help text with its default. click's own version would also show the
    allowed range, such as `1<=x<=1000000000`."""
    if option.required:
        return f"{option.help}  [required]"
    return (
        f"{option.help}  [default: {option.default}]" if option.show_default else f"{option.help}"
    )
