"""Runs a transformers language model one token at a time, on its own cache."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tracer.backends.hf.sources import quietly
from tracer.backends.hf.texts import ids_in
from tracer.backends.torch.intercept import Call, Handler
from tracer.backends.torch.pretrained import is_language_model
from tracer.backends.torch.runner import Runner
from tracer.backends.torch.structure import is_float, laid_out_like, to_array
from tracer.core.decoding import DecodeGap, Decoder
from tracer.core.long_logits import is_long
from tracer.core.protocols import Arrays

_CACHES = ("past_key_values", "cache", "cache_params")  # what transformers' models call theirs
_FIRST_TOKENS = 4  # at most, that a decoder is given before it writes
_ATTENTION = "scaled_dot_product_attention"
Inputs = dict[str, torch.Tensor]


def decoder_of(runner: Runner, handle: Handler | None = None) -> "ModuleDecoder | None":
    """None for a module whose cache is not known, such as a user's wrapper."""
    module = getattr(runner.layout.root, "_orig_mod", runner.layout.root)
    return ModuleDecoder(runner, handle) if is_language_model(module) else None


@dataclass(frozen=True)
class ModuleDecoder(Decoder):
    runner: Runner
    handle: Handler | None = None  # runs each unit, where the target is an emulation

    @property
    def _module(self) -> Any:
        return getattr(self.runner.layout.root, "_orig_mod", self.runner.layout.root)

    def _run(self, feed: Arrays, work: Callable[[Inputs], Any], handle: Handler | None = None) -> Any:
        with quietly():
            return self.runner.run_steps(lambda: work(self.runner.named_inputs(feed)), handle or self.handle)

    def _last(self, count: int) -> dict[str, int]:
        """The logits of a whole window may be gigabytes."""
        takes = inspect.signature(type(self._module).forward).parameters
        return {"logits_to_keep": count} if "logits_to_keep" in takes else {}

    def _start(self, inputs: Inputs, length: int) -> "_Session":
        tokens = inputs["input_ids"].shape
        cut = {name: one[:, :length] if one.shape == tokens else one for name, one in inputs.items()}
        return _Session(self.runner.layout.root, cut | self._last(1))

    def _steps(self, inputs: Inputs, count: int) -> Iterator[torch.Tensor]:
        ids = inputs["input_ids"]
        session = self._start(inputs, ids.shape[1] - count)
        return (session.step(token[:, None]) for token in ids[:, -count:].unbind(1))

    def prefill(self, feed: Arrays, count: int) -> np.ndarray:
        result = self._run(feed, lambda inputs: self.runner.layout.root(**inputs, **self._last(count)))
        return to_array(result.logits[:, -count:].clone())

    def decode(self, feed: Arrays, count: int) -> np.ndarray:
        return to_array(self._run(feed, lambda inputs: torch.stack(list(self._steps(inputs, count)), 1)))

    def generate(self, feed: Arrays, most: int) -> tuple[list[int], bool]:
        stops = ids_in(self._module.generation_config.eos_token_id)

        def work(inputs: Inputs) -> list[int]:
            session = self._start(inputs, inputs["input_ids"].shape[1])
            tokens = [int(session.logits.argmax())]
            while len(tokens) < most and tokens[-1] not in stops:
                tokens.append(int(session.step(inputs["input_ids"].new_tensor([tokens[-1:]])).argmax()))
            return tokens

        def after_encoder(inputs: Inputs) -> list[int]:
            """transformers knows each model's first tokens, such as Whisper's language, and the tokens to suppress."""
            inputs = {name: one for name, one in inputs.items() if not name.startswith("decoder_")}
            room = getattr(self._module.config, "max_target_positions", most + _FIRST_TOKENS) - _FIRST_TOKENS
            greedy = {"do_sample": False, "num_beams": 1, "use_cache": True, "return_dict_in_generate": True}
            return self._module.generate(**inputs, **greedy, max_new_tokens=min(most, room)).sequences[0].tolist()

        tokens = self._run(feed, after_encoder if self._module.config.is_encoder_decoder else work)
        return tokens, tokens[-1] in stops

    def gaps(self, feed: Arrays, count: int) -> Sequence[DecodeGap]:
        forcer = _Forcer(feed["input_ids"].shape[1])

        def work(inputs: Inputs) -> None:
            is_large = is_long((*inputs["input_ids"].shape, self.runner.deferred_width))
            self.runner.layout.root(**inputs, use_cache=True, **self._last(1) if is_large else {})
            forcer.position = None
            steps = self._steps(inputs, count)
            for position in range(-count, 0):
                forcer.position = position
                next(steps)

        self._run(feed, work, forcer.unit)
        return list(forcer.gaps.values())


class _Session:
    """A prompt that has been run, and the cache that it has left."""

    def __init__(self, module: Any, inputs: dict[str, Any]) -> None:
        self._module = module
        self._take(module(**inputs, use_cache=True))

    def _take(self, result: Any) -> None:
        self.logits = result.logits[:, -1]
        self._cache = {name: result[name] for name in _CACHES if name in result}
        if not self._cache:
            raise RuntimeError("it returns no cache")

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self._take(self._module(input_ids=tokens, use_cache=True, **self._cache))
        return self.logits


class _Forcer:
    """Keeps each unit's results in prefill. In a decode step, it compares the unit with those and puts them in."""

    def __init__(self, length: int) -> None:
        self.position: int | None = 0  # 0 in prefill, None while the cache is filled, and then counted from the end
        self.gaps: dict[str, DecodeGap] = {}
        self._length = length
        self._results: dict[Hashable, torch.Tensor] = {}
        self._cached: dict[Hashable, Sequence[torch.Tensor]] = {}

    def unit(self, call: Call) -> Any:
        result = call.run()
        if self.position is None or (call.module is None and call.op != _ATTENTION):
            return result
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, torch.Tensor) or not is_float(first):
            return result
        cached = call.arguments.args[1:3] if call.op == _ATTENTION else ()
        if self.position == 0:
            self._results[call.key], self._cached[call.key] = first.clone(), cached
            return result
        if (expected := self._at_position(self._results.get(call.key), first)) is None:
            return result
        gap = DecodeGap(call.name, _error(expected, first), *self._in_cache(self._cached[call.key], cached))
        if call.name not in self.gaps or gap.error > self.gaps[call.name].error:
            self.gaps[call.name] = gap
        forced = laid_out_like(first, expected.clone())
        return (forced, *result[1:]) if isinstance(result, tuple) else forced

    def _at_position(self, whole: torch.Tensor | None, one: torch.Tensor) -> torch.Tensor | None:
        if whole is None or whole.numel() != one.numel() * self._length or whole.ndim != one.ndim:
            return None
        axes = [axis for axis, size in enumerate(whole.shape) if size == self._length != one.shape[axis]]
        return whole.select(axes[-1], self.position or 0).reshape(one.shape) if axes else None

    def _in_cache(self, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """A sliding window holds only the last tokens, and a static cache has room for more."""
        if len(ours) < 2 or len(theirs) < 2 or ours[0].ndim != 4:
            return ()
        seen, errors = self._length + 1 + (self.position or 0), {}
        for name, whole, held in zip(("keys", "values"), ours, theirs, strict=True):
            heads, kept = min(whole.shape[1], held.shape[1]), min(held.shape[2], seen)
            whole, held = (one[:, :: one.shape[1] // heads] for one in (whole, held))
            errors[name] = _error(whole[:, :, seen - kept : seen], held[:, :, :kept])
        keys = ours[0].float()
        offset = keys.mean(2).abs().max() / keys.square().mean(2).sqrt().median().clamp(min=1e-30)
        worst = "keys" if 2 * errors["keys"] >= errors["values"] else "values"  # the same error costs more in keys
        return errors[worst], worst, float(offset)


def _error(expected: torch.Tensor, got: torch.Tensor) -> float:
    error = (got.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf)) if expected.isfinite().all() else 0.0
