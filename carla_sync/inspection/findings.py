"""A finding: something wrong, its figures, and its fix."""

from typing import Any

Finding = dict[str, Any]


def error(code: str, topic: str | None, message: str, **figures: object) -> Finding:
    """Data is lost, or pairs would be wrong unless the user acts."""
    return {"code": code, "severity": "error", "topic": topic, "message": message, **figures}


def warning(code: str, topic: str | None, message: str, **figures: object) -> Finding:
    return error(code, topic, message, **figures) | {"severity": "warning"}


def info(code: str, topic: str | None, message: str, **figures: object) -> Finding:
    """Worth knowing, though it is what the user asked for."""
    return error(code, topic, message, **figures) | {"severity": "info"}
