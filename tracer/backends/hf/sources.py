"""Where a Hugging Face model lies, and the one way to load a part of it."""

import contextlib
import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tracer.core.errors import InputError
from tracer.core.files import is_hub_name

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LONGEST_REASON = 240


def is_checkpoint(source: Any) -> bool:
    """Whether it is `hf:NAME`, or a folder that `save_pretrained` wrote."""
    if is_hub_name(source):
        return True
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(os.path.expanduser(source))
    if not os.path.isdir(folder) or os.path.exists(folder / "manifest.json"):  # a capture or a dump
        return False
    return os.path.isfile(folder / "config.json") or any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def library() -> ModuleType:
    try:
        with quietly():
            import transformers
    except ImportError as error:
        raise InputError(
            f"Hugging Face models, text and images need transformers, which cannot be imported ({error}). "
            "Run: pip install transformers pillow"
        ) from None
    return transformers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Libraries log advice to their own callers and draw bars, which would bury the report."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class Source:
    label: str
    location: str  # as `from_pretrained` takes it
    may_download: bool = False
    trusts_code: bool = False

    @staticmethod
    def of(given: Any, trusts_code: bool = False) -> "Source":
        label = os.fspath(given)
        if not is_hub_name(given):
            if not os.path.isdir(folder := os.path.expanduser(label)):
                raise InputError(f"{label} is no folder. Give a Hugging Face folder, or a name as hf:ORG/MODEL.")
            return Source(label, os.path.abspath(folder), False, trusts_code)
        if not _NAME.fullmatch(name := label[3:].strip()):
            raise InputError(f"{label} is no name on the Hugging Face Hub. Write it as hf:ORG/MODEL.")
        return Source(label, name, True, trusts_code)

    def load(self, what: str, from_pretrained: Callable[..., Any], **options: Any) -> Any:
        """Only `hf:NAME` may use the network, and a repository's own code runs only if the user said so."""
        bars = library().utils.logging
        had_bars = bars.is_progress_bar_enabled()
        bars.disable_progress_bar()
        try:
            with quietly():
                return from_pretrained(
                    self.location, local_files_only=not self.may_download, trust_remote_code=self.trusts_code, **options
                )
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise self._error(what, error) from None
        finally:
            if had_bars:
                bars.enable_progress_bar()

    def file(self, name: str) -> Path | None:
        """Returns a small file beside the weights, or None if the model has none of that name."""
        if os.path.isdir(self.location):
            return path if (path := Path(self.location, name)).is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            found = try_to_load_from_cache(self.location, name)  # it also knows of a file that does not exist
            with quietly():
                found = hf_hub_download(self.location, name) if found is None and self.may_download else found
        except Exception:  # The hub has many kinds of error, and after any of them the task is inferred.
            return None
        return Path(found) if isinstance(found, str) else None

    def folder(self) -> Path:
        """Where its weights lie. Those of `hf:NAME` are downloaded first."""
        if not self.may_download:
            return Path(self.location)
        from huggingface_hub import snapshot_download

        patterns = ["*.safetensors", "*.safetensors.index.json"]
        return Path(self.load("model", lambda name, **_: snapshot_download(name, allow_patterns=patterns)))

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder().glob("*.safetensors"))

    def _error(self, what: str, error: Exception) -> InputError:
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason and not self.trusts_code:
            return InputError(
                f"The {what} of {self.label} needs Python code from its own repository, which is never run unasked. "
                "If you trust it, give --trust-remote-code."
            )
        fix = "Check the name, the network and your access" if self.may_download else "Check that the folder is whole"
        if isinstance(error, ImportError):
            fix = "Install the package that it needs"
        return InputError(f"The {what} of {self.label} does not load: {reason[:_LONGEST_REASON].rstrip('.')}. {fix}.")


def generation_config_of(source: Source, config: Any) -> Any:
    """Without a file of its own, it comes from the model's configuration."""
    try:
        return source.load("generation config", lambda name, trust_remote_code, **options: _generation(name, options))
    except InputError:
        with quietly():
            return library().GenerationConfig.from_model_config(config)


def _generation(name: str, options: dict[str, Any]) -> Any:
    return library().GenerationConfig.from_pretrained(name, **options)
