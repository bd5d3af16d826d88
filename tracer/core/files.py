"""Checks on the files that users name, and writing that leaves no half file behind."""

import contextlib
import errno
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import secrets
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tracer.core.errors import CannotWrite, InputError

StrPath = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")
_LFS_POINTER = b"version https://git-lfs"
_FUNCTION_REFERENCE = re.compile(r"(?P<file>.+\.py):(?P<function>[^:/\\]*)", re.IGNORECASE)
_WRITE_FAULTS = {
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


def check_output(path: StrPath, inputs: Iterable[StrPath]) -> Path:
    """`path`, once it is known that a file can be written there without harm to `inputs` (files or folders)."""
    output = Path(os.path.expanduser(path))
    real = Path(os.path.realpath(output))
    for given in inputs:
        file = function_file(given) if is_function_reference(given) else given
        source = Path(os.path.realpath(os.path.expanduser(file)))
        if real == source or (os.path.exists(real) and os.path.exists(source) and real.samefile(source)):
            raise InputError(f"The output {output} would overwrite the input {given}. Choose another name.")
        if source in real.parents:
            raise InputError(f"The output {output} lies in the input folder {given}. Write it outside that folder.")
    if os.path.isdir(real):
        raise InputError(f"The output {output} is a folder. Give the name of a file.")
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(f"The output {output} is a pipe or a device. Give the name of a file.")
    if not os.path.isdir(real.parent):
        raise InputError(f"The folder {real.parent} for the output {output} does not exist. Create it first.")
    if not os.access(real.parent, os.W_OK | os.X_OK):
        raise InputError(f"The folder {real.parent} is not writable. Choose another place for {output.name}.")
    return output


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` only if the block ends without error. It has no suffix."""
    final = Path(os.path.realpath(check_output(path, ())))  # write through a link, and keep the link
    temporary = final.with_name(f".tracer-{secrets.token_hex(6)}")
    try:
        with _unnamed_until_whole(temporary) as draft:
            yield draft
            _flush(draft)
        if final.exists():
            shutil.copymode(final, temporary)
        temporary.replace(final)
    except OSError as error:
        cause = _WRITE_FAULTS.get(error.errno or 0, error.strerror or str(error))
        raise CannotWrite(f"Cannot write {path}: {cause}. {_way_out(error, 'choose another place')}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: StrPath, text: str) -> None:
    with atomic_output(path) as temporary:
        temporary.write_bytes(text.encode())


@contextlib.contextmanager
def _unnamed_until_whole(path: Path) -> Iterator[Path]:
    """On Linux a file can be written before it has a name, so that not even a kill leaves a part of it behind."""
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptors := os.open(_DESCRIPTORS, os.O_RDONLY))
            stack.callback(os.close, file := os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666))
        except (OSError, AttributeError):  # another system, or a file system without such files
            file = None
        if file is None:
            path.touch(exist_ok=False)
            yield path
        else:
            yield _DESCRIPTORS / str(file)
            os.link(str(file), path, src_dir_fd=descriptors)


def _flush(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


def copy_model(model: Path, weights: Sequence[Path], folder: Path) -> Path:
    """Copies a model and the files that it reads into `folder`. If that fails, no model there has wrong weights."""
    with contextlib.ExitStack() as stack:  # it names the last file first
        for file in (model, *weights):
            _flush(shutil.copyfile(file, stack.enter_context(atomic_output(folder / file.name))))
        if weights:
            Path(os.path.realpath(folder / model.name)).unlink(missing_ok=True)
    return folder / model.name


def _way_out(error: OSError, besides_room: str) -> str:
    if error.errno in _WRITE_FAULTS:
        return f"Make room there, or {besides_room}."
    return "Choose a place that you may write to."


@contextlib.contextmanager
def reporting_full_disk(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _WRITE_FAULTS:
            raise
        raise CannotWrite(
            f"Cannot write {what}: {_WRITE_FAULTS[error.errno]}. Make room, or set TMPDIR to another place."
        ) from None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that is gone after the block."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # it tries to write to each place that it knows
        raise CannotWrite("No folder takes temporary files. Make room, or set TMPDIR to another place.") from None
    with (
        reporting_full_disk(f"temporary files in {parent}"),
        tempfile.TemporaryDirectory(prefix="tracer-", ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


def check_new_folder(output: StrPath, data: object) -> Path:
    """The real path of `output`, once it is known that a whole folder can be put there."""
    folder = Path(os.path.realpath(os.path.expanduser(output)))
    if not os.fspath(output) or not folder.parent.is_dir():
        raise InputError(f"The folder for the output {os.fspath(output)!r} does not exist. Create it first.")
    if folder.exists() and (not folder.is_dir() or not os.access(folder, os.R_OK) or any(folder.iterdir())):
        raise InputError(f"The output {output} exists and is no empty folder. Remove it, or choose another name.")
    if isinstance(data, str | os.PathLike) and Path(os.path.realpath(os.path.expanduser(data))) in folder.parents:
        raise InputError(f"The output {output} lies in the data folder {data}. Write it outside that folder.")
    return folder


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `folder` only if the block ends without error."""
    temporary = folder.with_name(f".tracer-{secrets.token_hex(6)}")
    try:
        temporary.mkdir()
        yield temporary
        if folder.is_dir():  # it is empty, and Windows renames nothing onto a folder
            folder.rmdir()
        temporary.replace(folder)
    except OSError as error:
        advice = _way_out(error, "use --samples")
        raise InputError(f"Cannot write {folder}: {error.strerror or error}. {advice}") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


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
