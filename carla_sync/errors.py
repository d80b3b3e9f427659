"""Errors meant for users: each is a sentence that names the cause and the fix."""


class CarlaSyncError(Exception):
    """The job failed."""

    exit_code = 1


class BadInputError(CarlaSyncError):
    """An argument or a file is wrong, and no work was started."""

    exit_code = 2
