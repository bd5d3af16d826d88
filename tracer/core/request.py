"""What a user gave a command, resolved once into typed sources, a recipe and options."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from reports.records.measures import TaskKind
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.options import COMMON, DATA, OUTPUTS, RUNTIME, WITH_DATA, Option

if TYPE_CHECKING:
    from emulators.recipes import Recipe

Side = Literal["model", "target"]


@dataclass(frozen=True, eq=False)
class SourceKind:
    """A kind of model or target, with all that is known of its backend before a framework is imported."""

    name: str
    claims: Callable[[Any, Side], bool]
    backend: str | type  # a subclass of Backend, or "module:class" to import it on first use
    options: Mapping[str, Option] = field(default_factory=dict)
    _: KW_ONLY
    packages: str = ""  # that the backend needs, as pip takes them
    is_device: bool = False  # it says nothing of its formats, so it is held to a recipe, and it takes each loop whole
    is_stored: bool = False  # it holds a result for each of the first samples, so they cannot be spread
    own_plans: tuple[str, str] | None = None  # a suffix that only plans for such a model have, and the error for others


@dataclass(frozen=True)
class Given:
    """A model or a target, as a path or a live object, with the kind that claimed it."""

    value: Any
    kind: SourceKind


_CALIBRATION_DATA = Option(
    *("PATH", "Inputs for static int8's ranges, in place of --data.", str, DATA),
    is_path=True,
    misuse="is for building a target with --recipe int8",
)
_STATE = Option(
    *("OUTPUT=INPUT", "Feed an output back, as a KV cache. * is a wildcard.", dict, OUTPUTS),
    misuse="is for ONNX models; a PyTorch module takes its cache among its inputs",
)
_LABELS = Option(
    *("[OUTPUT:]FILE", "A class for each sample: .npy, a table, or a folder for each class.", list, OUTPUTS),
)
_METRIC = Option(
    *("FILE.py:FUNCTION", "Your own metric: function(outputs, labels), or (all_outputs, all_labels).", str, OUTPUTS),
    is_path=True,
)
_STRICT_FP16 = Option(
    *("", "Round every fp16 node as a GPU does (default), or judge the model as this runtime runs it.", bool, OUTPUTS),
    commands=("sweep", "check"),
    flag="--strict-fp16/--no-strict-fp16",
)
_PROCESSOR = Option(
    *("FOLDER|hf:NAME", "The tokenizer or image processor, if the model has none.", str, DATA),
    commands=WITH_DATA,
    misuse="is for text or a folder of images, and the data is neither",
)
_CONTEXT = Option(
    *("N", "Cut running text into windows of N tokens.", int, DATA),
    commands=WITH_DATA,
    misuse="cuts text, and the data is no .txt, .jsonl, .csv or .tsv file",
)
_IMAGE_SIZE = Option(
    *("HxW", "The size of the images, for a model with no processor that takes any size.", str, DATA),
    commands=WITH_DATA,
    misuse="is for a folder of images, and the data is none",
)
_NORMALIZE = replace(
    _IMAGE_SIZE,
    metavar="HOW",
    help="For images with no processor: unit (0 to 1), imagenet, centered, none or MEAN/STD.",
)
_CONFIDENCE = Option(
    *("0.95", "Pass only if the goals are shown to hold on all such data, this surely.", float, OUTPUTS),
    commands=("check", "plan"),
)
_EMULATE = Option(
    *("", "Only emulate the recipe, and build no target.", bool, RUNTIME),
    commands=["trace"],
    misuse="is for a --recipe, and a --target always runs",
)
_GENERATE = Option(
    "N", "Show both models' greedy text side by side, for up to N tokens.", int, OUTPUTS, commands=["trace"]
)
MAX_GENERATED_TOKENS = 8192


def _of_data(metavar: str, help: str, kind: type = str, section: str = DATA) -> Option:
    return Option(metavar, help, kind, section, commands=WITH_DATA)


@dataclass(frozen=True)
class Request:
    """One model with one target or recipe. A field with an Option is a keyword of the commands, and a flag."""

    model: Given
    data: object
    target: Given | None = None
    recipe: "Recipe | None" = None
    _: KW_ONLY
    recipe_source: object = None  # the recipe as it was typed
    backend_options: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    known_options: Mapping[str, Option] = field(default_factory=dict, repr=False)  # all that the backends have
    samples: Annotated[
        int | None, _of_data("N", "Use N samples from all over the data, in place of all.", int, COMMON)
    ] = None
    random: Annotated[bool, _of_data("", "Use random inputs in place of --data. They prove little.", bool)] = False
    shape: Annotated[str | Sequence[str], _of_data("NAME=1x3x224x224", "With --random: an input's shape.", list)] = ()
    seed: Annotated[int | None, _of_data("N", "With --random: the seed (0).", int)] = None
    processor: Annotated[StrPath | None, _PROCESSOR] = None
    context: Annotated[int | None, _CONTEXT] = None
    image_size: Annotated[str | int | None, _IMAGE_SIZE] = None
    normalize: Annotated[str | None, _NORMALIZE] = None
    trust_remote_code: Annotated[bool, _of_data("", "Let a Hugging Face repository run its own code.", bool)] = False
    batch_size: Annotated[int | None, Option("N", "Samples in one run; dynamic scales depend on it.", int, DATA)] = None
    calibration_data: Annotated[object, _CALIBRATION_DATA] = None
    labels: Annotated[object, _LABELS] = None
    metric: Annotated[object, _METRIC] = None
    task: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Option("[OUTPUT:]TASK", f"{', '.join(get_args(TaskKind))} (inferred).", list, OUTPUTS),
    ] = None
    pooling: Annotated[str | None, Option("mean|cls|last", "An embedding's pooling (inferred).", str, OUTPUTS)] = None
    mask: Annotated[str | None, Option("INPUT|none", "The input that marks padding (inferred).", str, OUTPUTS)] = None
    state: Annotated[Mapping[str, str] | None, _STATE] = None
    tolerance: Annotated[
        float | None, Option("REL_L2", "The output error that counts as noise (0.05 at 8 bits).", float, OUTPUTS)
    ] = None
    confidence: Annotated[float | None, _CONFIDENCE] = None
    strict_fp16: Annotated[bool, _STRICT_FP16] = True
    emulate: Annotated[bool, _EMULATE] = False
    generate: Annotated[int | None, _GENERATE] = None

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size is {self.batch_size}. Give 1 or more.")
        if self.context is not None and self.context < 2:
            raise InputError(f"The context is {self.context}. Give 2 tokens or more.")
        if self.generate is not None and not 1 <= self.generate <= MAX_GENERATED_TOKENS:
            raise InputError(f"--generate is {self.generate}. Give 1 to {MAX_GENERATED_TOKENS:,} tokens.")
        if self.tolerance is not None and not 0 < self.tolerance < float("inf"):
            raise InputError(f"The tolerance is {self.tolerance}. Give a rel-L2 above 0, such as 0.05.")
        if self.confidence is not None and not 0.5 < self.confidence < 1:
            raise InputError(f"The confidence is {self.confidence}. Give a share between 0.5 and 1, such as 0.95.")
        if self.processor is not None and (self.image_size is not None or self.normalize is not None):
            raise InputError("A --processor sets the size and the normalization itself. Give one or the other.")
        if self.random and self.data is not None:
            raise InputError("--random takes the place of --data. Give one of them.")
        if not self.random and (self.shape or self.seed is not None):
            raise InputError("--shape and --seed apply to --random only. Leave them out with --data.")

    @property
    def settings(self) -> dict[str, Any]:
        """Every option that was given, by its keyword."""
        own = {name: getattr(self, name) for name, option in OPTIONS.items() if option.is_given(getattr(self, name))}
        return own | dict(self.backend_options)

    def option(self, keyword: str) -> Option:
        return OPTIONS.get(keyword) or self.known_options[keyword]


OPTIONS: dict[str, Option] = {
    one.name: note for one in fields(Request) for note in getattr(one.type, "__metadata__", ())
}


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def labels_by_output(given: Any) -> dict[str | None, Any]:
    """Splits `OUTPUT:FILE`, alone or in a list. Labels that name no output are under None."""
    texts = listed(given)
    if not texts or not all(isinstance(text, str) for text in texts):
        return {} if given is None else {None: given}
    found: dict[str | None, Any] = {}
    for text in texts:
        colons = [] if os.path.exists(os.path.expanduser(text)) else [at for at, char in enumerate(text) if char == ":"]
        at = next((at for at in colons if os.path.exists(os.path.expanduser(text[at + 1 :]))), None)
        if at is None and not isinstance(given, str) and not os.path.exists(os.path.expanduser(text)):
            return {None: given}  # labels that are words, for the user's metric
        found[text[:at] if at else None] = text[at + 1 :] if at else text
    if len(found) < len(texts):
        raise InputError("Two files of labels are for the same output. Give each as OUTPUT:FILE.")
    return found


def label_of(source: object, what: str) -> str:
    source = source.value if isinstance(source, Given) else source
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.__name__ if inspect.isroutine(source) else f"{what} in memory"
