"""The file that a tap is saved in, and the tap that a user's file holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tracer.analysis.blocks import exits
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


def _bare(name: str) -> str:
    return re.sub(r"_(out|output)(_0)?$", "", _loosely(name))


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
        key, bare = _loosely(name), _bare(name)
        taps = of_taps.get(key) or of_units.get(key) or of_taps.get(bare) or of_units.get(bare) or set()
        if len(taps) == 1:
            found.setdefault(next(iter(taps)), name)
    return found


def match_modules(files: Iterable[str], named: Mapping[str, str], units: Sequence[Unit]) -> dict[str, list[str]]:
    """The taps that a file may hold, if a forward hook saved it under its module's path.

    That is one that leaves a block, or the result of any call of a leaf. `named` is what `match_names` found.
    """
    blocks: dict[str, list[Unit]] = defaultdict(list)
    calls: dict[str, list[str]] = defaultdict(list)
    for unit in units:
        calls[unit.name.partition("#")[0]] += unit.outputs[:1]
        for scope in unit.scope:
            blocks[_loosely(scope)].append(unit)
    found = {
        named[taps[0]]: taps
        for taps in calls.values()
        if len(taps) > 1 and taps[0] in named and named.keys().isdisjoint(taps[1:])
    }
    for file in sorted(set(files) - set(named.values())):
        # The hooks may have been set on a wrapper of the model.
        keys = (_loosely(file), _bare(file), re.sub(r"^[a-z]+_(?=[a-z])", "", _bare(file)))
        if members := next((blocks[key] for key in keys if key in blocks), None):
            found[file] = [*members[-1].outputs, *exits(units, [unit.name for unit in members])]
    return found
