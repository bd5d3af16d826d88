"""Says before a long job what it will take."""

import logging
import tempfile
from dataclasses import dataclass
from typing import Literal

Job = Literal["trace", "check", "plan"]  # A sweep is a check of each target.

_LONG_SECONDS = 60
# The estimate counts products and passes over weights. All else, and a busy machine, take up to so many times that.
_AT_MOST = 3
_LOG = logging.getLogger("tracer")


@dataclass(frozen=True)
class Forecast:
    seconds: float
    memory_bytes: int  # that the system cannot take back
    mapped_bytes: int  # of weights, which it can
    disk_bytes: int  # of temporary files


def announce(forecast: Forecast | None, targets: int = 1) -> None:
    if forecast is None or (seconds := targets * forecast.seconds) * _AT_MOST < _LONG_SECONDS:
        return
    unit, name = (3600, "hours") if seconds > 3600 else (60, "minutes") if seconds > 60 else (1, "seconds")
    least, most = (f"{float(f'{one / unit:.1g}'):g}" for one in (seconds, _AT_MOST * seconds))
    memory, mapped, disk = (
        f"{size / 1e9:.1f} GB" for size in (forecast.memory_bytes, forecast.mapped_bytes, forecast.disk_bytes)
    )
    _LOG.info(
        f"Estimate: {least} to {most} {name}, {memory} of memory beside {mapped} of mapped weights, and {disk} of "
        f"temporary files in {tempfile.gettempdir()}."
    )
