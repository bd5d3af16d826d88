"""Long names made short without making them alike."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from rich.cells import cell_len

from reports.text import printable

GAP = "…"

# A part ends after a slash, or after a dot that no index follows: "layer.4/" and "layers.4." are one part each.
_PART_END = re.compile(r"(?<=/)|(?<=\.)(?!\d)")
_NUMBER = re.compile(r"(\d{1,9})")


def shorten(names: Iterable[str], width: int) -> dict[str, str]:
    """A label for each name, within `width` cells where leaving out its commonest parts achieves that.

    Numbered parts stay, and so does any that tells the name from another. A name that would not fit stays whole.
    """
    whole = {name: printable(name) for name in names}
    if all(cell_len(text) <= width for text in whole.values()):
        return whole
    parts = {name: [part for part in _PART_END.split(text) if part] for name, text in whole.items()}
    holders: dict[str, set[str]] = {}
    for name, own in parts.items():
        for part in own:
            holders.setdefault(part, set()).add(name)
    labels = {name: _without_common_parts(own, holders, len(parts), width) for name, own in parts.items()}
    uses = Counter(labels.values())
    return {name: label if label and uses[label] == 1 else whole[name] for name, label in labels.items()}


def _without_common_parts(parts: Sequence[str], holders: Mapping[str, set[str]], names: int, width: int) -> str | None:
    def fitting(kept: Sequence[str]) -> int:
        """How many names hold all of these parts."""
        sets = sorted((holders[part] for part in kept if part != GAP), key=len)
        return len(sets[0].intersection(*sets[1:])) if sets else 0

    spare = [index for index, part in enumerate(parts[:-1]) if not _NUMBER.search(part)]
    # A prefix that most names share goes from all of them, so that their labels start alike.
    prefix = len(list(takewhile(lambda at: at in spare and 2 * len(holders[parts[at]]) > names, range(len(parts)))))
    kept = [GAP] * prefix + list(parts[prefix:])
    # The last part mostly names the op, and is the last to go.
    last = [len(parts) - 1] if any(map(_NUMBER.search, parts[:-1])) and not _NUMBER.search(parts[-1]) else []
    for index in sorted(spare[prefix:], key=lambda index: -len(holders[parts[index]])) + last:
        if cell_len(_joined(kept)) <= width:
            break
        fewer = [*kept[:index], GAP, *kept[index + 1 :]]
        if fitting(fewer) == fitting(kept):
            kept = fewer
    return label if cell_len(label := _joined(kept)) <= width else None


def _joined(parts: Sequence[str]) -> str:
    return re.sub(f"[/.]?{GAP}+", GAP, "".join(parts))


def join_numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    """Names that differ in one number as one, "layer.{0..5}/Add", with how many each stands for. Keeps their order."""
    pieces = {name: _NUMBER.split(name) for name in names}
    patterns = {
        name: [(tuple(own[:index]), tuple(own[index + 1 :])) for index in range(1, len(own), 2)]
        for name, own in pieces.items()
    }
    sizes = Counter(pattern for own in patterns.values() for pattern in own)
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for name, own in patterns.items():
        groups.setdefault(max(own, key=sizes.__getitem__, default=((name,), ())), []).append(name)
    joined = []
    for (before, after), members in groups.items():
        if len(members) == 1:
            joined.append((printable(members[0]), 1))
            continue
        numbers = sorted((pieces[name][len(before)] for name in members), key=int)
        unbroken = len(numbers) > 2 and numbers == [str(int(numbers[0]) + step) for step in range(len(numbers))]
        inside = f"{numbers[0]}..{numbers[-1]}" if unbroken else ",".join(numbers)
        joined.append((printable(f"{''.join(before)}{{{inside}}}{''.join(after)}"), len(members)))
    return joined
