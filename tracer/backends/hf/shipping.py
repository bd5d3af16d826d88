"""A written model in a folder with all that its users load beside it: config, tokenizer, processor and pooling."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tracer.backends.hf.processor import HubProcessor
from tracer.backends.hf.sources import Source
from tracer.core.errors import InputError
from tracer.metrics.declared import POOLING_FILE

MODEL_FILE = "model.onnx"  # the name that optimum, sentence-transformers and transformers.js look for
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MODEL_FILES = (
    *("config.json", "generation_config.json", POOLING_FILE),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)


def ship(model: Source, processor: Source, folder: Path, files: Sequence[Path]) -> list[Path]:
    """Fills the folder, and returns it in place of the model's files."""
    for file in files:
        shutil.copyfile(file, folder / file.name)
    with suppress(InputError):  # A model for images has no tokenizer.
        HubProcessor(processor).save_tokenizer(folder)
    for source, names in ((model, _MODEL_FILES), (processor, _PROCESSOR_FILES)):
        for name in names:
            if found := source.file(name):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, folder / name)
    return [folder]
