"""`tracer.extract`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracer.core.files import StrPath, atomic_folder, check_new_folder
from tracer.core.request import Request
from tracer.inputs import Opener, extract_unit


def extract(
    model: Any,
    data: Any,
    output: StrPath,
    *,
    unit: str,
    target: Any = None,
    recipe: Any = None,
    samples: int | None = None,
    processor: StrPath | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    runtime: str | None = None,
    precision_hint: str | None = None,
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
    request = Request.of(locals())
    folder = check_new_folder(output, data)
    with Opener(request) as opener, atomic_folder(folder) as temporary:
        opener.check([request])
        candidate = opener.open_units(request, to_edit=True)
        extract_unit(candidate.case, unit, temporary, opener.provenance(candidate))
    return Path(output)
