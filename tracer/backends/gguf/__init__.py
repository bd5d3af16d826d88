"""GGUF files and llama.cpp. The FP32 side is always a transformers model."""

import os
from typing import Any

from tracer.core.errors import InputError


def is_gguf(source: Any) -> bool:
    """By its name, or else by its first bytes: Ollama and the Hub's cache name files by their hashes."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(source)
    if path.lower().endswith(".gguf"):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def require_packages() -> None:
    try:
        import accelerate  # noqa: F401
        import gguf  # noqa: F401
        import torch  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"GGUF files need a package that cannot be imported ({error}). "
            "Run: pip install gguf torch transformers accelerate"
        ) from None
