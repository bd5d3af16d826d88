"""The file that a tap is saved in, and the tap that a user's file holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tracer.core.protocols import Unit

_LONGEST_STEM = 180


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """Safe on any file system, and distinct even where letter case is not."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in dict.fromkeys(names):
        stem = plain = re.sub(r"[^A-Za-z0-9_.#-]+", "_", name).strip("._-")[-_LONGEST_STEM:].lstrip(".-") or "tensor"
        count = 1
        while stem.casefold() in taken:
            count += 1
            stem = f"{plain}~{count}"
        taken.add(stem.casefold())
        stems[name] = stem
    return stems


def tap_stems(units: Sequence[Unit]) -> dict[str, str]:
    return file_stems(tap for unit in units for tap in unit.outputs)


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def match_names(files: Iterable[str], units: Sequence[Unit]) -> dict[str, str]:
    """The file of each tap. Separators and letter case play no part, unless only they tell two taps apart."""
    stems = tap_stems(units)
    exact = {tap: tap for tap in stems} | {stem: tap for tap, stem in stems.items()}
    of_taps, of_units = defaultdict(set), defaultdict(set)
    for unit in units:
        for tap in unit.outputs:
            of_taps[_loosely(tap)].add(tap)
        if unit.outputs:
            of_units[_loosely(unit.name)].add(unit.outputs[0])
    files = sorted(files)
    found = {exact[name]: name for name in files if name in exact}
    for name in (name for name in files if name not in exact):
        key = _loosely(name)
        bare = re.sub(r"_(out|output)(_0)?$", "", key)
        taps = of_taps.get(key) or of_units.get(key) or of_taps.get(bare) or of_units.get(bare) or set()
        if len(taps) == 1:
            found.setdefault(next(iter(taps)), name)
    return found
