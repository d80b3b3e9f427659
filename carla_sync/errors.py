"""Defines the errors and notes that users see. Each has a sentence with the cause and the fix, and
the options that apply the fix. The sentence names no command-line flag, because the API and the
nodes have none; `cli` adds them."""

from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    """Names a setting that an error or note recommends, such as `reference` or `offsets_ns`."""

    name: str
    # The recommended value, if it is known. A mapping has a value for each topic.
    value: str | int | Mapping[str, str | int] | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class Note(NamedTuple):
    """Tells the user about something that did not stop the job. Code must test `code`, and never
    parse the sentence."""

    code: str
    sentence: str
    options: tuple[Option, ...] = ()

    def __str__(self) -> str:
        return _with_options(self.sentence, self.options)


class CarlaSyncError(Exception):
    """Reports that a job failed. It is the base class of this package's errors."""

    exit_code = 1

    def __init__(self, sentence: str, *options: Option) -> None:
        super().__init__(sentence, *options)
        self.sentence, self.options = sentence, options

    def __str__(self) -> str:
        return _with_options(self.sentence, self.options)

    def about(self, subject: object) -> "CarlaSyncError":
        """Returns a copy of this error, prefixed with the name of the input that it concerns."""
        return type(self)(f"{subject}: {self.sentence}", *self.options)


class BadInputError(CarlaSyncError):
    """Reports that an argument or an input file is wrong, and that no work was started."""

    exit_code = 2


def _with_options(sentence: str, options: tuple[Option, ...]) -> str:
    return f"{sentence} See {', '.join(map(str, options))}." if options else sentence
