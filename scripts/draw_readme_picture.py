"""Draws docs/report.png: DETR in dynamic int8, traced on crops of some photographs.

    python scripts/draw_readme_picture.py coffee.png chelsea.png

Those two are CC0, from scikit-image's sample data. It needs the `torch` and `hf` extras, timm and Chromium.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForObjectDetection

import tracer

from onnxruntime.quantization import QuantType, quantize_dynamic  # isort: skip

CROPS, SIDE = 10, 320  # of each photograph
PICTURE = Path(__file__).resolve().parents[1] / "docs/report.png"


def crops(file: Path, generator: np.random.Generator) -> list[np.ndarray]:
    photo, found = Image.open(file).convert("RGB"), []
    for _ in range(CROPS):
        side = int(min(photo.size) * generator.uniform(0.7, 1))
        left, top = (generator.integers(size - side + 1) for size in photo.size)
        pixels = np.asarray(photo.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))) / 255
        found.append(((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1))
    return found


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detr = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.detr(pixel_values)
        return found.logits, found.pred_boxes


def main(files: list[Path]) -> None:
    generator, model = np.random.default_rng(0), Detector().eval()
    pixels = np.float32([crop for file in files for crop in crops(file, generator)])
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
    torch.onnx.export(model, (torch.tensor(pixels[:1]),), "detr.onnx", **names, opset_version=17, dynamo=False)
    model.detr.config.save_pretrained(".")
    quantize_dynamic("detr.onnx", "int8.onnx", ["MatMul", "Gemm"], weight_type=QuantType.QInt8)
    print(tracer.trace("detr.onnx", pixels, target="int8.onnx", examples=1, html="report.html"))
    window = ["--headless", "--no-sandbox", "--hide-scrollbars", "--user-data-dir=profile", "--window-size=900,910"]
    subprocess.run(["chromium", *window, "--screenshot=page.png", Path("report.html").resolve().as_uri()], check=True)
    Image.open("page.png").convert("RGB").quantize(dither=Image.Dither.NONE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    photographs = [Path(name).resolve() for name in sys.argv[1:]] or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(photographs)
