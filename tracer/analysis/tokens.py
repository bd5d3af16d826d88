"""What a trace of a language model adds: its worst tokens, and its massive activations."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reports.records.tokens import MassiveActivation, PositionKl, WorstToken
from tracer.analysis import thresholds
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.protocols import Step
from tracer.core.tasks import Spell
from tracer.metrics.padding import over_tap
from tracer.metrics.scores import Scores

_WORST_TOKENS, _CONTEXT, _MOST_CHANNELS = 10, 12, 8
_VALUES_FOR_A_MEDIAN = 4099
_SPANS = 8


def as_numbers(ids: Sequence[int]) -> str:
    return "".join(f"[{one}]" for one in ids)


def worst_tokens(case: Case, scores: Scores, spell: Spell) -> tuple[WorstToken, ...]:
    output = next((one for one in scores.outputs.values() if one.tokens.parts and one.task.token_ids), None)
    if output is None:
        return ()
    tokens, found = output.tokens.array, []
    for token in tokens[np.argsort(-tokens["kl"], kind="stable")[:_WORST_TOKENS]]:
        sample, position = int(token["sample"]), int(token["position"])
        batch = case.data.load(case.data.split([sample], 1)[0])
        ids, kept = batch.feed[output.task.token_ids or ""][0], case.tasks.positions(batch.feed)
        if token["kl"] > 0 and position < len(ids):
            before = [int(one) for at, one in enumerate(ids[: position + 1]) if kept is None or kept[0, at]]
            found.append(
                WorstToken(
                    sample=sample,
                    position=position,
                    kl=float(token["kl"]),
                    context=spell(before[-_CONTEXT:]),
                    expected=spell([int(token["expected"])]),
                    chosen=spell([int(token["chosen"])]),
                )
            )
    return tuple(found)


def kl_by_position(scores: Scores) -> tuple[PositionKl, ...]:
    """A fault of long contexts shows as a KL that rises."""
    output = next((one for one in scores.outputs.values() if one.tokens.parts and not one.broken), None)
    if output is None or not len(tokens := output.tokens.array):
        return ()
    length = int(tokens["position"].max()) + 1
    width = math.ceil(length / _SPANS)
    sums, counts = (np.bincount(tokens["position"] // width, weights) for weights in (tokens["kl"], None))
    return tuple(
        PositionKl(start=at * width, stop=min((at + 1) * width, length), kl=float(sums[at] / counts[at]))
        for at in np.flatnonzero(counts).tolist()
        if math.isfinite(sums[at])
    )


def half_window_notes(case: Case, scores: Scores) -> list[str]:
    """The KL on the tokens that the runtime's own tool counts, so that the two can be compared."""
    tool = case.setup.target.half_window_tool if case.setup.target else ""
    output = next((one for one in scores.outputs.values() if one.tokens.parts and not one.broken), None)
    if not tool or output is None:
        return []
    positions = output.tokens.array["position"]
    length = int(positions.max()) + 1
    kl = output.tokens.array["kl"][(positions >= length // 2) & (positions < length - 1)]
    if len(positions) != length * len(output.rows) or not kl.size:  # no windows, but padded lines
        return []
    return [f"{tool} counts only the second half of each window. There the KL divergence is {kl.mean():.3g}."]


def massive_activations(runner: TrialRunner, sample: int) -> tuple[MassiveActivation, ...]:
    """The largest first. One sample shows them: they come with the first token, whatever it is."""
    case = runner.case
    if not any(task.kind == "tokens" for task in case.tasks.outputs.values()):
        return ()
    (found,) = runner.workers.map("Massive activations", _massive_in, case.data.split([sample], 1))
    return tuple(sorted(found, key=lambda one: -abs(one.peak))[:_MOST_CHANNELS])


def _massive_in(case: Case, samples: tuple[int, ...]) -> list[MassiveActivation]:
    batch, found = case.data.load(samples), dict[tuple[int, int], MassiveActivation]()
    kept = case.tasks.positions(batch.feed)

    def visit(step: Step) -> None:
        for tap in step.outputs.values():
            if not isinstance(tap, np.ndarray) or tap.dtype.kind != "f" or tap.ndim not in (2, 3) or not tap.size:
                continue
            shown = over_tap(kept, tap.shape)
            sizes = np.abs(tap if shown is None else np.where(shown, tap, 0)).reshape(-1, tap.shape[-1])
            peaks, some = sizes.max(0), sizes.reshape(-1)[:: sizes.size // _VALUES_FOR_A_MEDIAN | 1]
            typical = float(np.median(some[some > 0])) if some.any() else 0.0
            least = max(thresholds.MASSIVE, thresholds.MASSIVE_RATIO * typical)
            channels = np.flatnonzero((peaks > least) & (peaks < thresholds.MASK_SIZE))
            for channel in channels.tolist() if typical and len(channels) < len(peaks) / 4 else ():
                row = int(sizes[:, channel].argmax())
                peak, key = float(tap.reshape(sizes.shape)[row, channel]), (tap.shape[-1], channel)
                position = row % tap.shape[-2]
                here = MassiveActivation(
                    unit=step.unit.name, channel=channel, position=position, peak=peak, typical=typical
                )
                first = found.setdefault(key, replace(here, units=0))
                # It is named where it takes its size, and not where it is passed on.
                origin = here if abs(peak) > thresholds.MASSIVE_GROWTH * abs(first.peak) else first
                found[key] = replace(origin, units=first.units + 1)

    case.model.golden(batch, visit)
    return list(found.values())
