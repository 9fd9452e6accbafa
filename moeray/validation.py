"""Puts a pydantic validation error into one sentence."""

from pydantic import ValidationError


def describe(error: ValidationError) -> str:
    """Returns the first problem, after the path of its field."""
    problem = error.errors(include_input=False, include_url=False)[0]
    place = ".".join(str(part)[:60] for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}." if place else f"{message}."
