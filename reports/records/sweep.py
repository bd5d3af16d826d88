"""The record of a sweep."""

from dataclasses import dataclass, field
from typing import Literal

from reports.records.closeness import Closeness
from reports.records.provenance import Provenance
from reports.records.record import Report
from reports.records.verdict import NextCommand

# Two timings that differ by less than this share count as the same.
TIMING_NOISE = 0.05


@dataclass(frozen=True, kw_only=True)
class SlowKernel:
    """One kind of kernel in a row that is slower than FP32, from the runtime's profile."""

    kernel: str
    # "float": a MatMul or Conv that runs in FP32. "conversion": between formats. "slow": a costly one that FP32 lacks.
    kind: Literal["float", "conversion", "slow"]
    share: float  # of the row's time
    nodes: tuple[str, ...]  # slowest first


@dataclass(frozen=True, kw_only=True)
class Clip:
    """One sample's audio. A value is None where the audio has NaN, or needs equal lengths and lacks them."""

    sample: int
    path: str
    length: int  # in frames
    golden_length: int
    peak: float | None = None
    rms: float | None = None
    rel_l2: float | None = None
    snr_db: float | None = None
    spectrum_db: float | None = None  # the distance between the two average spectra, which any lengths have
    not_finite_count: int = 0


@dataclass(frozen=True, kw_only=True)
class SweepRow(Closeness):
    source: Literal["model", "recipe", "target"]
    size_bytes: int | None = None  # with external weights
    compression: float | None = None
    latency_ms: dict[int, float] = field(default_factory=dict)  # the median, by batch size
    latency_quartiles_ms: dict[int, tuple[float, float]] = field(default_factory=dict)
    latency_runs: dict[int, int] = field(default_factory=dict)
    latency_ratio: dict[int, float] = field(default_factory=dict)  # to FP32's
    relative_latency: float | None = None  # their geometric mean; None unless it ran at every batch size
    slow_kernels: tuple[SlowKernel, ...] = ()
    unbeaten: bool = False
    meets_goal: bool | None = None  # None without a goal
    path: str | None = None  # where the model is, if it was given or kept
    plan_command: str | None = None  # that would fix it, if it misses a goal
    clips: tuple[Clip, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def spectrum_db(self) -> float | None:
        """The mean over its audio."""
        distances = [clip.spectrum_db for clip in self.clips if clip.spectrum_db is not None]
        return sum(distances) / len(distances) if distances else None

    @property
    def slower_at(self) -> list[int]:
        """The batch sizes at which it is slower than FP32, by more than noise and in three runs of four."""
        return [
            batch
            for batch, ratio in self.latency_ratio.items()
            if ratio > 1 + TIMING_NOISE
            and ratio * self.latency_quartiles_ms.get(batch, (0, 0))[0] > self.latency_ms.get(batch, 0)
        ]


@dataclass(frozen=True, kw_only=True)
class SweepReport(Report):
    samples: int
    batch_size: int  # of the runs that were compared
    rows: tuple[SweepRow, ...]  # FP32 first
    goals: tuple[str, ...] = ()
    recommended: str | None = None
    sample_rate: int | None = None
    notes: tuple[str, ...] = ()
    next_commands: tuple[NextCommand, ...] = ()  # other than those of the rows
    provenance: Provenance

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError("a sweep has a row for FP32")

    @property
    def met(self) -> bool:
        """False only if there are goals, and no low-precision row meets them."""
        return not self.goals or self.recommended is not None
