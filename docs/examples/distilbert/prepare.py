"""Exports DistilBERT's sentiment model, quantizes it with ONNX Runtime's defaults, and saves inputs and labels.

    python prepare.py dev.tsv

The file has a header, then a sentence, a tab and 0 or 1 on each line, as SST-2's dev.tsv in GLUE has.
Needs torch and transformers, and downloads the model from Hugging Face.
"""

import csv
import os
import sys
import warnings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from transformers import AutoModelForSequenceClassification, AutoTokenizer

CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES, TOKENS = 256, 56
INPUTS = ["input_ids", "attention_mask"]

if len(sys.argv) != 2:
    sys.exit(__doc__)
warnings.simplefilter("ignore")  # the exporter has many, and none concerns this model

with open(sys.argv[1], encoding="utf-8-sig", newline="") as table:
    sentences, labels = zip(
        *list(csv.reader(table, delimiter="\t", quoting=csv.QUOTE_NONE))[1 : SAMPLES + 1], strict=True
    )
tokenize = AutoTokenizer.from_pretrained(CHECKPOINT)
tokens = tokenize(list(sentences), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
np.savez("inputs.npz", **{name: tokens[name] for name in INPUTS})
np.save("labels.npy", np.array(labels, np.int64))

model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, attn_implementation="eager").eval()
torch.onnx.export(
    model,
    tuple(torch.tensor(tokens[name][:2]) for name in INPUTS),
    "float.onnx",
    input_names=INPUTS,
    output_names=["logits"],
    dynamic_axes={name: [0] for name in [*INPUTS, "logits"]},
    opset_version=17,
    dynamo=False,
)


class FirstSentences(CalibrationDataReader):
    starts = iter(range(0, 32, 8))

    def get_next(self):
        start = next(self.starts, None)
        return None if start is None else {name: tokens[name][start : start + 8] for name in INPUTS}


quantize_static("float.onnx", "int8.onnx", FirstSentences())
print("Wrote float.onnx, int8.onnx, inputs.npz and labels.npy.")
