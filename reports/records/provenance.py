"""What a report was made from."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Provenance:
    model: str  # paths as the user gave them, or a few words for a live object
    data: str
    positions: tuple[int, ...] | None = None  # of the samples that were taken from the data; None for its first
    target: str | None = None
    target_kind: str | None = None  # as its backend names it; None without a target, or if an old report does not say
    recipe: str  # its name, or a summary of the formats read out of the target
    runtime: str
    cpu: str
    versions: dict[str, str] = field(default_factory=dict)
