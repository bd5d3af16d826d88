"""Runs a module on a batch, with its units handed to a handler, and leaves the module as it was."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.binding import Binding, output_arrays
from tracer.backends.torch.checkpoints.opening import METHOD
from tracer.backends.torch.heap import trimming
from tracer.backends.torch.intercept import Bystander, Call, CallLayout, Handler, Results, intercepting, returning
from tracer.backends.torch.loading import is_compiled
from tracer.backends.torch.long_windows import deferrable_width, deferring
from tracer.backends.torch.pretrained import is_language_model, pretrained_in
from tracer.backends.torch.quick_linear import QuickLinears, is_quicker
from tracer.backends.torch.state import Snapshot, inference, setting
from tracer.backends.torch.structure import Arguments
from tracer.backends.torch.widening import Widening, blocks_of
from tracer.backends.torch.written_weights import finding_writes
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch

_LONGEST_REASON = 300


class _Escape(BaseException):
    """Carries an error of ours through the model's code, which may catch any Exception."""


def reason(error: BaseException) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text[:_LONGEST_REASON]}".removesuffix(": ")


def outside_model(work: Callable[..., Any], *arguments: Any) -> Any:
    """For a handler: whatever `work` raises ends the run, and is raised to whoever started it."""
    try:
        return work(*arguments)
    except Exception as error:
        raise _Escape from error


class Runner:
    def __init__(
        self,
        module: nn.Module,
        binding: Binding,
        device: torch.device,
        blocks: Collection[str] = (),
        *,
        inner: nn.Module | None = None,
        as_deployed: bool = False,
        widened: Sequence[nn.Module] = (),
    ) -> None:
        """`as_deployed` lets its autocast work, and its compiled parts too in a run that nobody watches.

        The blocks that are `widened` hold their weights in 16 bits or off the device, and run in FP32 on it.
        """
        self._widened = widened
        self.layout, self.binding, self.device = CallLayout(module, blocks, inner), binding, device
        self._as_deployed, self._parts = as_deployed, list(module.modules())
        self.has_autocast = False  # its code has asked for autocast, and was refused
        self._snapshot = Snapshot(module)
        is_eager_language_model = is_language_model(pretrained_in(module)) and not is_compiled(module)
        self._trimmed = blocks_of(module) if is_eager_language_model else []
        # A user's own module runs on the kernels that it has for them.
        self._is_quick = is_eager_language_model and (not as_deployed or METHOD in vars(module)) and is_quicker()
        self.deferred_width = deferrable_width(module)  # of the logits, if those of long windows are deferred
        self._knows_writes = as_deployed  # a deployed module has had its first run

    def _note_autocast(self) -> None:
        self.has_autocast = True

    def arguments(self, batch: Batch) -> Arguments:
        return self.binding.arguments(batch.feed, self.device)

    def outputs(self, batch: Batch) -> Arrays:
        """Of a run that nobody watches."""
        return output_arrays(self.run(self.arguments(batch)))

    @contextmanager
    def _tracking(self, widening: Widening) -> Iterator[None]:
        """Records a graph for the gradients of activations, and not of weights."""
        with ExitStack() as stack:
            for weight in self.layout.root.parameters():
                stack.enter_context(setting(weight, "requires_grad", False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(widening.saving(self.layout.root))
            yield

    def run(
        self,
        arguments: Arguments,
        handle: Handler | None = None,
        bystander: Bystander | None = None,
        with_gradients: bool = False,
        known: Results | None = None,
    ) -> Any:
        """What the module returns. Blocks with a `known` result do not run. Raises CannotRun."""
        with self._kernels(), deferring(self.deferred_width, arguments):
            return self._run(
                partial(arguments.give_to, self.layout.root), handle, bystander, with_gradients, known or {}
            )

    def run_steps(self, work: Callable[[], Any], handle: Handler | None = None) -> Any:
        """For `work` that calls the module again and again. Its units have the same names each time."""
        with self._kernels():
            return self._run(work, handle, None, False, {}, repeats=True)

    def _kernels(self) -> AbstractContextManager[Any]:
        return QuickLinears() if self._is_quick else nullcontext()

    def named_inputs(self, feed: Arrays) -> dict[str, torch.Tensor]:
        binding = Binding((), {name: name for name in feed}, self.binding.dtype)
        return dict(binding.arguments(feed, self.device).kwargs)

    def _run(
        self,
        work: Callable[[], Any],
        handle: Handler | None,
        bystander: Bystander | None,
        with_gradients: bool,
        known: Results,
        repeats: bool = False,
    ) -> Any:
        failed: list[str] = []

        def handled(call: Call) -> Any:
            assert handle is not None
            try:
                return handle(call)
            except Exception:
                failed.append(call.name)
                raise

        watching = nullcontext() if handle is None else intercepting(self.layout, handled, bystander, repeats)
        is_first, self._knows_writes = not self._knows_writes, True
        on_autocast = None if self._as_deployed else self._note_autocast
        try:
            with (
                finding_writes(self.layout.root) if is_first else nullcontext(),
                inference(self._parts, self.device, on_autocast, self._as_deployed and handle is None),
                Widening([block for block in self._widened if block not in known], self.device) as widening,
                self._tracking(widening) if with_gradients else nullcontext(),
                returning(known),
                trimming(self._trimmed),
                watching,
            ):
                return work()
        except _Escape as escape:
            assert escape.__cause__ is not None
            raise escape.__cause__ from None
        except Exception as error:
            raise CannotRun(f"{failed[-1] if failed else 'forward'} fails with {reason(error)}") from None
        finally:
            self._snapshot.restore()
            if is_first:
                self._snapshot = Snapshot(self.layout.root)
