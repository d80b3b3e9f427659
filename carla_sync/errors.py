"""Errors and notes for users: a sentence with the cause and the fix, and the options that make
that fix. The sentence names no flag, since the API and the nodes have none; `cli` adds them."""

from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    """A setting, by its name in the library, such as `reference` or `offsets_ns`."""

    name: str
    # What to set it to, where that is known. A mapping goes by topic.
    value: str | int | Mapping[str, str | int] | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class Note(NamedTuple):
    """What a user should know of a job that went on. Code goes by `code`, never by the sentence."""

    code: str
    sentence: str
    options: tuple[Option, ...] = ()

    def __str__(self) -> str:
        return _with_options(self.sentence, self.options)


class CarlaSyncError(Exception):
    """The job failed."""

    exit_code = 1

    def __init__(self, sentence: str, *options: Option) -> None:
        super().__init__(sentence, *options)
        self.sentence, self.options = sentence, options

    def __str__(self) -> str:
        return _with_options(self.sentence, self.options)

    def about(self, subject: object) -> "CarlaSyncError":
        """The same error, saying which of several inputs it is about."""
        return type(self)(f"{subject}: {self.sentence}", *self.options)


class BadInputError(CarlaSyncError):
    """An argument or a file is wrong, and no work was started."""

    exit_code = 2


def _with_options(sentence: str, options: tuple[Option, ...]) -> str:
    return f"{sentence} See {', '.join(map(str, options))}." if options else sentence
