"""Both models' greedy text, side by side."""

from collections.abc import Sequence
from itertools import zip_longest

from reports.records.tokens import Continuation, Generation
from tracer.core.decoding import Written
from tracer.core.tasks import Spell

_FEWEST_REPEATS, _SHORTEST_LOOP = 3, 12  # times, and tokens in all
_LATE = 2  # a text that is so many times as long as FP32's has missed its end


def _loops(tokens: Sequence[int]) -> bool:
    """Whether the text ends in the same tokens over and over."""
    for period in range(1, len(tokens) // _FEWEST_REPEATS + 1):
        length = max(_FEWEST_REPEATS * period, _SHORTEST_LOOP)
        if length <= len(tokens) and list(tokens[-length:-period]) == list(tokens[len(tokens) - length + period :]):
            return True
    return False


def _continuation(written: Written, spell: Spell) -> Continuation:
    tokens, has_stopped = written
    return Continuation(
        text=spell(tokens[:-1] if has_stopped else tokens),
        tokens=len(tokens),
        ending="stop" if has_stopped else "loop" if _loops(tokens) else "length",
    )


def side_by_side(sample: int, prompt: str, ours: Written, theirs: Written, spell: Spell) -> Generation:
    expected, got = _continuation(ours, spell), _continuation(theirs, spell)
    at = next((at for at, (one, other) in enumerate(zip_longest(ours[0], theirs[0])) if one != other), None)
    runs_past = expected.ending == "stop" and ours[0][-1] in theirs[0][:-1]
    is_late = expected.ending == "stop" != got.ending and got.tokens >= _LATE * expected.tokens
    loops = got.ending == "loop" != expected.ending
    return Generation(
        sample=sample,
        prompt=prompt,
        expected=expected,
        got=got,
        parts_at=at,
        shared="" if at is None else spell(ours[0][:at]),
        fault="does_not_stop" if runs_past else "loops" if loops else "does_not_stop" if is_late else None,
    )


def generation_warnings(generations: Sequence[Generation]) -> list[str]:
    counts = {
        words: sum(one.fault == fault for one in generations)
        for fault, words in (("loops", "repeats itself"), ("does_not_stop", "does not stop"))
    }
    return [
        f"In {count} of {len(generations)} generated texts the target {words}, where FP32 has no such fault."
        for words, count in counts.items()
        if count
    ]
