"""How long work tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, the jobs that are done, and all of them


def silent(stage: str, done: int, total: int) -> None:
    """Shows nothing."""
