"""`tracer.extract`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracer.backends.onnx.extraction import extract_unit
from tracer.core.files import StrPath, atomic_folder, check_new_folder
from tracer.inputs import Request, open_case


def extract(
    model: Any,
    data: Any,
    output: StrPath,
    *,
    unit: str,
    target: Any = None,
    recipe: Any = None,
    samples: int | None = None,
    provider: str | None = None,
    session_options: Mapping[str, Any] | None = None,
    custom_ops: Sequence[StrPath] = (),
) -> Path:
    """Saves one unit as a stand-alone model, with its worst sample and the expected output, and returns the folder.

    Args:
        model: The FP32 ONNX model.
        data: Its inputs, as for `trace`.
        output: A folder that is new or empty.
        unit: The unit's name, one of its nodes or tensors, or the end of its name.
        target: The low-precision ONNX model. The other arguments are those of `trace`.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    folder = check_new_folder(output, data)
    request = Request(
        model, data, target, recipe, samples, provider=provider, session_options=session_options, custom_ops=custom_ops
    )
    case, provenance = open_case(request)
    with atomic_folder(folder) as temporary:
        extract_unit(case, unit, temporary, provenance)
    return Path(output)
