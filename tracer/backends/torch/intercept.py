"""Catches the units of a running module: each call of a leaf module, and each torch function between them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from tracer.backends.torch import operations
from tracer.backends.torch.structure import Arguments

_IDLE_MODULES = (
    *(nn.Identity, nn.Flatten, nn.Unflatten, nn.Sequential, nn.ModuleList, nn.ModuleDict),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_HOLDERS = (nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class Call:
    key: Hashable  # the same for this call in every run, and in a cast copy of the module
    name: str
    op: str
    function: Callable[..., Any]
    arguments: Arguments
    path: str = ""  # of the leaf, or of the module whose code makes the call
    module: nn.Module | None = None  # the leaf

    def run(self) -> Any:
        return self.arguments.give_to(self.function)


Handler = Callable[[Call], Any]
Bystander = Callable[[str, Callable[..., Any], Arguments], Any]  # runs a function that is no unit
Results = Mapping[nn.Module, Callable[[], Any]]


def is_leaf(module: nn.Module, path: str) -> bool:
    if not path and not type(module).__module__.startswith("torch.nn."):
        return False  # or the whole model would be one unit
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return not isinstance(module, _IDLE_MODULES + _HOLDERS) and all(isinstance(child, _HOLDERS) for child in children)


def leaf_name(module: nn.Module, path: str) -> str:
    return path or type(module).__name__.lower()


def numbered(name: str, count: int) -> str:
    return name if count == 1 else f"{name}#{count}"


def modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """A compiled module has the path of its wrapper."""
    return {
        ".".join(piece for piece in path.split(".") if piece != "_orig_mod"): module
        for path, module in root.named_modules()
    }


class CallLayout:
    """A module's submodules by path, and which are leaves. The `blocks` count as leaves, whatever they hold."""

    def __init__(self, root: nn.Module, blocks: Collection[str] = (), inner: nn.Module | None = None) -> None:
        """Paths start at `inner`, where the root only wraps that."""
        self.root, self.blocks = root, blocks
        self.modules = modules_by_path(root if inner is None else inner)
        self.leaves = {path for path, module in self.modules.items() if path in blocks or is_leaf(module, path)}


class _Catcher(TorchFunctionMode):
    def __init__(self, handle: Handler, bystander: Bystander | None, taken: Mapping[str, object]) -> None:
        super().__init__()
        self._handle, self._bystander, self._taken = handle, bystander, taken
        self._counts: Counter[Hashable] = Counter()
        self.path = ""
        self.is_inside = False  # of a unit

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.is_inside:
            return func(*args, **(kwargs or {}))
        op = operations.name_of(func)
        if operations.is_idle(op) and self._bystander is None:
            return func(*args, **(kwargs or {}))
        arguments = Arguments(tuple(args), kwargs or {})
        if operations.is_idle(op) or not operations.reads_floats(arguments):
            return self._bystander(op, func, arguments) if self._bystander else arguments.give_to(func)
        return self.function_called(op, func, arguments)

    def function_called(self, op: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        name = f"{self.path}.{op}" if self.path else op
        if name in self._taken:
            name += "()"
        place = self.path, op, operations.call_site()
        key, name = (place, self._count(place)), numbered(name, self._count(name))
        return self._unit(Call(key, name, op, function, arguments, self.path))

    def leaf_called(self, path: str, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        name = leaf_name(module, path)
        name = numbered(name, self._count(name))
        op = type(module).__name__.removeprefix("Parametrized")
        return self._unit(Call(name, name, op, forward, arguments, path, module))

    def restart(self) -> None:
        self._counts.clear()

    def _count(self, key: Hashable) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def _unit(self, call: Call) -> Any:
        self.is_inside = True
        try:
            return self._handle(call)
        finally:
            self.is_inside = False


def _set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """None brings back the class's own."""
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward


@contextmanager
def returning(results: Results) -> Iterator[None]:
    """While it lasts, these modules give those results and run nothing."""
    before = {module: vars(module).get("forward") for module in results}
    try:
        for module, result in results.items():
            _set_forward(module, wraps(module.forward)(partial(lambda result, /, *_, **__: result(), result)))
        yield
    finally:
        for module, forward in before.items():
            _set_forward(module, forward)


@contextmanager
def intercepting(
    layout: CallLayout, handle: Handler, bystander: Bystander | None = None, repeats: bool = False
) -> Iterator[None]:
    """While it lasts, `handle` runs each unit. A hook could only watch, so each module's `forward` is wrapped.

    With `repeats`, calls are numbered anew each time that the model or its encoder starts.
    """
    catcher = _Catcher(handle, bystander, layout.modules)
    before = {path: vars(module).get("forward") for path, module in layout.modules.items()}

    def wrapped(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if catcher.is_inside:
            return forward(*args, **kwargs)
        module = layout.modules[path]
        if path in layout.leaves:
            # The handler gets the leaf as its owner knows it, and may copy it.
            wrapper = vars(module).get("forward")
            _set_forward(module, before[path])
            try:
                return catcher.leaf_called(path, module, forward, Arguments(args, kwargs))
            finally:
                _set_forward(module, wrapper)
        outer, catcher.path = catcher.path, path
        try:
            return forward(*args, **kwargs)
        finally:
            catcher.path = outer

    try:
        for path, module in layout.modules.items():
            if path or path in layout.leaves:
                wrapper = partial(wrapped, path, module.forward)
                vars(wrapper)["__wrapped__"] = module.forward  # for code that reads its signature
                _set_forward(module, wrapper)
        with catcher, ExitStack() as stack:
            for part in _starts(layout.root) if repeats else ():
                stack.enter_context(part.register_forward_pre_hook(lambda *_: catcher.restart()))
            yield
    finally:
        for path, module in layout.modules.items():
            _set_forward(module, before[path])


def _starts(root: Any) -> list[nn.Module]:
    """transformers' `generate` runs an encoder by itself, and then the whole model for each token."""
    return [root, root.get_encoder()] if getattr(getattr(root, "config", None), "is_encoder_decoder", False) else [root]


class _OperationCatcher(_Catcher):
    def function_called(self, op: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        if (body := operations.opened(function)) is None:
            return super().function_called(op, function, arguments)
        with self:
            return arguments.give_to(body)


def run_operations(
    function: Callable[..., Any], arguments: Arguments, handle: Handler, bystander: Bystander | None = None
) -> Any:
    """Runs one unit, while `handle` runs each torch function that it is made of."""
    with _OperationCatcher(handle, bystander, {}):
        return arguments.give_to(function)
