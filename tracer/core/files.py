"""Checks on the files that users name, their Python functions, and temporary folders."""

import contextlib
import errno
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from tracer.core.errors import InputError, MachineFault

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # what editors and spreadsheets save
_LFS_POINTER = b"version https://git-lfs"
_FUNCTION_REFERENCE = re.compile(r"(?P<file>.+\.py):(?P<function>[^:/\\]*)", re.IGNORECASE)
WRITE_FAULTS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "it passes the largest file size allowed there",
}


def require_file(path: StrPath, what: str) -> Path:
    """`path`, once it is known to be a readable file with real content. `what` is its role, such as "model"."""
    file = Path(os.path.expanduser(path))
    try:
        if file.is_dir():
            raise InputError(f"The {what} {file} is a folder. Give the path of the file itself.")
        if file.exists() and not file.is_file():
            raise InputError(f"The {what} {file} is a pipe or a device. Save it as a file and give that.")
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except (FileNotFoundError, NotADirectoryError):
        if file.is_symlink():
            raise InputError(f"The {what} {file} links to {file.readlink()}, which is gone. Fix the link.") from None
        raise InputError(f"The {what} {file} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"The {what} {file} cannot be read: {error.strerror}. Check its path and rights.") from None
    if not start:
        raise InputError(f"The {what} {file} is empty. Save or download it again.")
    if start == _LFS_POINTER:
        raise InputError(f"The {what} {file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return file


def is_file_of_kind(source: object, suffix: str, mark: bytes, offset: int = 0) -> bool:
    """A file is known by its name or its first bytes, since Ollama and the Hub's cache name files by their hashes."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(source)
    if path.lower().endswith(suffix):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(offset + len(mark))[offset:] == mark


def read_text(path: StrPath, what: str) -> str:
    """Returns the text with plain line ends."""
    if (file := require_file(path, what)).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{file} passes the limit of {MAX_TEXT_BYTES >> 20} MiB for text. Give a part of it.")
    found = charset_normalizer.from_path(file, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False).best()
    if found is None or "\0" in str(found):
        raise InputError(f"The {what} {file} is not UTF-8 text. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", str(found))


@contextlib.contextmanager
def reporting_full_disk(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in WRITE_FAULTS:
            raise
        raise MachineFault(
            f"Cannot write {what}: {WRITE_FAULTS[error.errno]}. Make room, or set TMPDIR to another place."
        ) from None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that is gone after the block."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # it tries to write to each place that it knows
        raise MachineFault("No folder takes temporary files. Make room, or set TMPDIR to another place.") from None
    with (
        reporting_full_disk(f"temporary files in {parent}"),
        tempfile.TemporaryDirectory(prefix="tracer-", ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:100] or "model"


def is_function_reference(text: object) -> bool:
    """Whether `text` has the form `file.py:function`."""
    return isinstance(text, str | os.PathLike) and _FUNCTION_REFERENCE.fullmatch(os.fspath(text)) is not None


def is_hub_name(text: object) -> bool:
    """Whether `text` has the form `hf:NAME`."""
    return isinstance(text, str | os.PathLike) and os.fspath(text)[:3].lower() == "hf:"


def function_file(reference: StrPath) -> Path:
    """The file of `file.py:function`."""
    return _split_reference(reference)[0]


def load_function(reference: StrPath) -> Callable[..., Any]:
    """Imports the file of `file.py:function`, which can import its neighbours, and returns the function."""
    file, name = _split_reference(reference)
    members = _import_file(file)
    if name not in members:
        own = [
            key
            for key, value in members.items()
            if callable(value) and getattr(value, "__module__", None) == members["__name__"]
        ]
        offer = f"It defines: {', '.join(own)}." if own else "Define it there."
        raise InputError(f"{file} has no function {name!r}. {offer}")
    if not callable(members[name]):
        kind = type(members[name]).__name__
        raise InputError(f"{name!r} in {file} is a {kind}, not a function. Name a function that returns it.")
    return members[name]


def describe_failure(error: BaseException, file: Path) -> str:
    """An error from a user's code in one line, with the last line of `file` that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {error}"


def _split_reference(reference: StrPath) -> tuple[Path, str]:
    match = _FUNCTION_REFERENCE.fullmatch(os.fspath(reference))
    name = match["function"].strip().removesuffix("()") if match else ""
    if not match or not name.isidentifier():
        raise InputError(f"{reference} does not name a function. Write it as file.py:function.")
    return require_file(match["file"], "Python file").resolve(), name


def _import_file(file: Path) -> dict[str, Any]:
    # A name of its own keeps a user's `model.py` or `random.py` from hiding another module. The content is part of
    # it, so that two references into one file share one import and an edited file is imported again.
    source = file.read_bytes()
    name = f"_tracer_user_{hashlib.sha256(os.fsencode(file) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(file.parent) not in sys.path:
            sys.path.insert(0, str(file.parent))
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(file)))
        module.__file__ = str(file)
        sys.modules[name] = module
        try:
            exec(compile(source, str(file), "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, KeyboardInterrupt):
                raise
            raise InputError(
                f"Importing {file} failed with {describe_failure(error, file)}. Fix it so that it can be imported."
            ) from error
    return vars(sys.modules[name])
