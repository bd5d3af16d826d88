"""Where a target's tokenizer, chat template or stop tokens give other tokens or text than the model's.

Each is judged by what it does to trial texts and chats, so one that is only spelled otherwise is no difference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

from tracer.backends.hf.texts import Chat, TemplateRefusal, TextSettings

_COMPARED_CHARACTERS, _PIECE = 200_000, 2_000
_MOST_SUSPECTS = 2_000  # tokens whose entries differ, and whose text is tried
# None has several spaces before a digit: transformers and llama.cpp read SmolLM2's sound tokenizer otherwise there.
_TRIAL_TEXTS = (
    "Hello, World! It's 12345.6789, and they'LL say: don't.",
    "def main(x):\n    if x:\n\t\treturn [1, 2]   # done\n\n\nend",
    "naïve café, Привет, 你好, 🙂",
)
_USER, _SYSTEM = {"role": "user", "content": "What is 2 + 2?"}, {"role": "system", "content": "Be brief."}
_ANSWER = {"role": "assistant", "content": "It is four."}
_TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
_TRIAL_CHATS: Sequence[tuple[Chat, dict[str, Any]]] = (
    ([_USER], {}),
    ([_SYSTEM, _USER], {}),
    ([_USER, _ANSWER], {}),
    ([_SYSTEM, _USER, _ANSWER, {"role": "user", "content": " And\nnow? "}, _ANSWER, _USER], {}),
    ([_USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nFour."}, _USER], {}),
    ([_USER], {"enable_thinking": False}),
    ([_USER], {"tools": [_TOOL], "name": "tool_use"}),
    ([_USER, _CALL, {"role": "tool", "content": "4"}], {"tools": [_TOOL], "name": "tool_use"}),
)


def text_differences(
    ours: TextSettings, theirs: TextSettings, text: str = "", chats: Sequence[Chat] = (), generates: bool = True
) -> list[str]:
    """A clause for each, about the target. `text` and `chats` are the user's. Raises CannotRun."""
    found = [_in_start(ours, theirs), _in_tokens(ours, theirs, text)]
    if generates:
        found += [_in_template(ours, theirs, chats), *stop_differences(ours, theirs)]
    return list(filter(None, found))


def _in_start(ours: TextSettings, theirs: TextSettings) -> str | None:
    def added(side: TextSettings) -> tuple[list[int], list[int]]:
        assert side.encode is not None
        whole, inner = list(side.encode("a", True)), list(side.encode("a", False))
        at = next((at for at in range(len(whole)) if whole[at : at + len(inner)] == inner), 0)
        return whole[:at], whole[at + len(inner) :]

    if ours.encode is None or theirs.encode is None:
        return None
    for where, own, other in zip(("start token (bos)", "end token (eos)"), added(ours), added(theirs), strict=True):
        if own != other:
            words = [", ".join(map(side.named, ids)) or "none" for side, ids in ((theirs, other), (ours, own))]
            return f"its tokenizer adds {words[0]} as a text's {where}, where the model's adds {words[1]}"
    return None


def _first_difference(own: Sequence[Any], other: Sequence[Any]) -> int:
    return next(at for at, (one, another) in enumerate(zip_longest(own, other)) if one != another)


def _plain(token: str) -> str:
    """Converters write SentencePiece's mark as a space in some tokens."""
    return token.replace("▁", " ")


def _in_tokens(ours: TextSettings, theirs: TextSettings, text: str) -> str | None:
    if theirs.is_converted:  # The converter drops tokens past the embedding's end, such as an image's.
        ours = replace(
            ours, vocabulary={one: name for one, name in ours.vocabulary.items() if one < len(theirs.vocabulary)}
        )
    if ours.encode is None or theirs.encode is None:
        return None
    changed = [one for one, name in ours.vocabulary.items() if _plain(theirs.vocabulary.get(one, "")) != _plain(name)]
    for token in changed[:_MOST_SUSPECTS]:
        if token in theirs.vocabulary and (spelled := theirs.spell([token])).strip() != ours.spell([token]).strip():
            return f"its tokenizer spells token {token} as {spelled!r}, and the model's as {ours.spell([token])!r}"
    for piece in filter(None, chain(_TRIAL_TEXTS, _suspect_texts(ours, theirs, changed))):
        if (own := list(ours.encode(piece, False))) != (other := list(theirs.encode(piece, False))):
            at = _first_difference(own, other)
            own, other = own[at : at + 3], other[at : at + 3]
            return (
                f"its tokenizer gives other tokens: {other} ({theirs.spell(other)!r}), where the model's gives "
                f"{own} ({ours.spell(own)!r})"
            )
    # A report may be shared, so it does not quote the user's own text.
    for start in range(0, min(len(text), _COMPARED_CHARACTERS), _PIECE):
        piece = text[start : start + _PIECE].strip()
        if list(ours.encode(piece, False)) != list(theirs.encode(piece, False)):
            return f"its tokenizer gives other tokens in characters {start:,} to {start + _PIECE:,} of the data's text"
    return None


def _suspect_texts(ours: TextSettings, theirs: TextSettings, changed: Sequence[int]) -> Iterator[str]:
    """The texts of the tokens that could come out otherwise, whether or not the user's text has them."""
    yield from (ours.vocabulary[one] for one in islice(sorted(ours.special_ids & ours.vocabulary.keys()), 512))
    by_text = {name: token for token, name in ours.vocabulary.items()}
    pairs = zip_longest(ours.merges, theirs.merges) if theirs.merges or not theirs.is_converted else ()
    lacking = set(ours.merges) - set(theirs.merges)
    merged = (merge.replace(" ", "") for pair in pairs if pair[0] != pair[1] for merge in pair if merge)
    first = (merge.replace(" ", "") for merge in ours.merges if merge in lacking) if theirs.merges else ()
    suspects = chain(changed, (by_text[name] for name in chain(first, merged) if name in by_text))
    texts = (ours.spell([token]) for token in islice(suspects, _MOST_SUSPECTS))
    yield from (text for text in texts if "\ufffd" not in text)  # half a character is no text
    if not theirs.is_converted:  # whose vocabulary is padded with tokens that no text gives
        yield from islice((name for one, name in theirs.vocabulary.items() if one not in ours.vocabulary), 512)


def _rendered(side: TextSettings, chat: Chat, with_prompt: bool, more: dict[str, Any]) -> str | TemplateRefusal:
    try:
        return side.render(chat, with_prompt, **more)
    except TemplateRefusal as error:
        return error


def _in_template(ours: TextSettings, theirs: TextSettings, chats: Sequence[Chat]) -> str | None:
    if not ours.templates:
        return None
    if not theirs.templates:
        return "it has no chat template, and the model has one"
    for chat, more in (*_TRIAL_CHATS, *((chat, {}) for chat in chats)):
        for with_prompt in (True, False):
            own, other = (_rendered(side, chat, with_prompt, more) for side in (ours, theirs))
            if not isinstance(own, str) or own == other:
                continue
            if not isinstance(other, str):
                return f"its chat template refuses a chat that the model's takes ({other})"
            if chat in chats:
                return f"its chat template writes chat {chats.index(chat) + 1} of the data otherwise than the model's"
            start = max(_first_difference(own, other) - 20, 0)
            return (
                f"its chat template writes {other[start : start + 70]!r}, where the model's writes "
                f"{own[start : start + 70]!r}"
            )
    return None


def stop_differences(ours: TextSettings, theirs: TextSettings) -> Iterator[str]:
    def listed(side: TextSettings, ids: Any) -> str:
        return ", ".join(map(side.named, sorted(ids)[:4])) or "none"

    def last(side: TextSettings) -> frozenset[int]:
        """vLLM also stops at the tokenizer's end token."""
        return frozenset(one for one, name in side.vocabulary.items() if name == side.named_tokens.get("eos_token"))

    needed, known = ours.stop_ids, ours.stop_ids | ours.implied_stop_ids | last(ours)
    if theirs.is_converted:
        # A file names one or two stop tokens, so it needs only those that end an answer, and may add special ones.
        text = _rendered(ours, [_USER, _ANSWER], False, {}) if ours.templates else None
        ending = text.rpartition(_ANSWER["content"])[2] if isinstance(text, str) else ""
        needed = frozenset(one for one in needed if ours.vocabulary.get(one, "\0") in ending) or needed & last(ours)
        known |= ours.special_ids
    missing = needed - theirs.stop_ids - theirs.implied_stop_ids
    missing |= frozenset() if theirs.is_converted else last(ours) - theirs.stop_ids - last(theirs)
    if missing:
        yield (
            f"it does not stop at {listed(ours, missing)}, the model's stop token (eos), so its answers run on; "
            f"it stops at {listed(theirs, theirs.stop_ids)}"
        )
    elif extra := (theirs.stop_ids | last(theirs)) - known:
        yield f"it has {listed(theirs, extra)} as a stop token (eos), so it ends answers where the model goes on"
