"""Image files as a model's input: reading them right, and preparing them for a model that brings no processor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_NORMALIZATIONS = {
    "unit": "0/1",
    "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225",
    "centered": "0.5/0.5",
    "none": f"0/{1 / 255}",
}
_LARGEST_SIDE = 16_384


def read_image(file: Path, is_grey: bool) -> Any:
    """Returns it as an upright Pillow image of 8 bits a channel."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError("Images need Pillow, which cannot be imported. Run: pip install pillow") from None
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode[0] in "IF":  # Pillow would clip these at 255.
                has_16_bits = image.mode.startswith("I;16") or stored.format in ("PNG", "PPM")
                values = np.asarray(image, np.float64) / (65535 if has_16_bits and image.mode != "F" else 1)
                if not ((values >= 0) & (values <= 1)).all() or (image.mode == "I" and not has_16_bits):
                    raise ValueError("its 32-bit values have no known range")
                image = Image.fromarray(np.rint(255 * values).astype(np.uint8))
            return image.convert("L" if is_grey else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        advice = "Remove it, or save it again with 8 or 16 bits, or as floats from 0 to 1."
        raise InputError(f"The image {file} cannot be read ({error}). {advice}") from None


@dataclass(frozen=True)
class PlainImages:
    """Stretches an RGB or grey image to the input's size, scales it to 0 to 1, and normalizes it."""

    spec: InputSpec
    is_channels_last: bool
    channels: int
    size: tuple[int, int] | None  # height and width; None keeps each image's own
    mean: np.ndarray
    std: np.ndarray
    note: str

    @staticmethod
    def of(specs: Sequence[InputSpec], size: str | int | None, normalize: str | None) -> "PlainImages":
        spec = specs[0] if specs else InputSpec("", np.dtype(np.float32))
        shape = (spec.shape or (None, 3, None, None))[-3:]
        if len(specs) > 1 or len(spec.shape or shape) not in (3, 4) or not {shape[0], shape[-1]} & {1, 3}:
            raise InputError(
                "The model has no image processor, and does not take one image of 1 or 3 channels. "
                "Name a --processor, or save its inputs as arrays."
            )
        is_last = shape[0] not in (1, 3)
        (height, width), channels = shape[:2] if is_last else shape[1:], shape[-1 if is_last else 0] or 3
        sides = (height, width) if height and width else None
        if size is not None:
            asked = [int(side) for side in re.findall(r"\d{1,9}", str(size))]
            if len(asked) not in (1, 2) or not 0 < min(asked) <= max(asked) <= _LARGEST_SIDE:
                raise InputError(f"--image-size is {size}. Give a side, or height and width, as in 224 or 480x640.")
            if sides not in (None, (asked[0], asked[-1])):
                raise InputError(f"The model takes images of {height}x{width} only. Leave --image-size out.")
            sides = asked[0], asked[-1]
        name = normalize or ("none" if spec.dtype is not None and spec.dtype.kind in "iu" else "unit")
        mean, std = _read_normalization(name, channels)
        stretched = f"stretched to {sides[0]}x{sides[1]}" if sides else "left at their own size"
        note = f"The model has no image processor. Images are {'RGB' if channels == 3 else 'grey'}, {stretched}, and "
        note += (
            "scaled to 0 to 1. If it was trained otherwise, give --normalize."
            if name == "unit"
            else f"normalized as {name}."
        )
        return PlainImages(spec, is_last, channels, sides, mean, std, note)

    def image(self, file: Path) -> Arrays:
        image = read_image(file, self.channels == 1)
        image = image.resize(self.size[::-1], resample=2) if self.size else image  # Pillow's code for bilinear is 2.
        values = (np.atleast_3d(np.asarray(image, np.float32)) / 255 - self.mean) / self.std
        values = np.rint(values) if self.spec.dtype is not None and self.spec.dtype.kind in "iu" else values
        return {self.spec.name: (values if self.is_channels_last else values.transpose(2, 0, 1))[None]}


def _read_normalization(given: str, channels: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        text = _NORMALIZATIONS.get(given.strip().lower(), given)
        mean, std = (np.broadcast_to(np.array(part.split(","), np.float32), channels) for part in text.split("/"))
        if np.isfinite(mean).all() and (std > 0).all():
            return mean, std
    except ValueError:
        pass
    raise InputError(
        f"--normalize is {given}. Give {', '.join(_NORMALIZATIONS)}, or MEAN/STD for values from 0 to 1, "
        f"with 1 or {channels} numbers each, as in 0.5/0.25."
    )
