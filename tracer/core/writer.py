"""The one way to write an output. It checks every path before the work, and leaves no half file behind."""

import contextlib
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from tracer.core.errors import InputError, MachineFault
from tracer.core.files import WRITE_FAULTS, StrPath

_DESCRIPTORS = Path("/proc/self/fd")


class Writer:
    """Writes the outputs of one command. Reserve each path before the work starts."""

    def __init__(self, inputs: Iterable[StrPath] = (), parts: Callable[[], Iterable[Path]] = tuple) -> None:
        """`parts` finds the files that the inputs refer to. It opens them, so it runs only if an output exists."""
        self._inputs, self._parts = list(inputs), cache(lambda: list(parts()))
        self._flags: dict[Path, str] = {}
        self._kept: set[Path] = set()

    def reserve(self, path: StrPath, flag: str, sides: Sequence[Path] = (), is_kept: bool = False) -> Path:
        """Checks a file and the side files that come with it. A kept file is one whose name we chose."""
        if os.fspath(path) in ("", "-"):
            raise InputError(f"{flag} writes a file, not the standard output. Give it a file name.")
        output = Path(os.path.expanduser(path))
        if sides and _real(output).parent != _real(output.parent):
            raise InputError(
                f"{output} is a link into another folder, and {sides[0].name} must lie beside the model. "
                f"Give the real path, {_real(output)}."
            )
        for file in (output, *sides):
            real = self._take(file, flag)
            if os.path.isdir(real):
                raise InputError(f"The output {file} is a folder. Give the name of a file.")
            if os.path.exists(file) and not os.path.isfile(file):
                raise InputError(f"The output {file} is a pipe or a device. Give the name of a file.")
            if file is not output or is_kept:
                self._kept.add(real)
                if os.path.exists(real) and real.stat().st_mtime_ns != _stamp(output, real, real):
                    raise InputError(
                        f"{flag} would replace {file}, which is not an earlier output of ours. "
                        f"Move or remove that file, or give {flag} another path."
                    )
        return output

    def reserve_folder(self, path: StrPath, flag: str) -> Path:
        """Checks a folder that is written as a whole."""
        folder = self._take(Path(os.path.expanduser(path)), flag)
        if folder.exists() and (not folder.is_dir() or not os.access(folder, os.R_OK) or any(folder.iterdir())):
            raise InputError(f"The output {path} exists and is no empty folder. Remove it, or choose another name.")
        return folder

    def make_folder(self, path: StrPath) -> Path:
        """Makes a folder for kept files, if it is not there."""
        self._spare(folder := Path(os.path.expanduser(path)), self._inputs)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another place.") from None
        return folder

    def _take(self, output: Path, flag: str) -> Path:
        real = _real(output)
        self._spare(output, [*self._inputs, *(self._parts() if os.path.isfile(real) else ())])
        if (other := self._flags.setdefault(real, flag)) != flag:
            raise InputError(f"{other} and {flag} both write {output}. Give each a file of its own.")
        if not os.path.isdir(real.parent):
            raise InputError(f"The folder {real.parent} for the output {output} does not exist. Create it first.")
        if not os.access(real.parent, os.W_OK | os.X_OK):
            raise InputError(f"The folder {real.parent} is not writable. Choose another place for {output.name}.")
        return real

    @staticmethod
    def _spare(output: Path, inputs: Iterable[StrPath]) -> None:
        real = _real(output)
        for given in inputs:
            source = _real(given)
            if source in real.parents or (source == real and os.path.isdir(source)):
                raise InputError(f"The output {output} lies in the input folder {given}. Write it outside that folder.")
            if real == source or (os.path.exists(real) and os.path.exists(source) and real.samefile(source)):
                raise InputError(f"The output {output} would overwrite the input {given}. Choose another name.")

    def write(self, output: Path, content: bytes | Path, sides: Sequence[Path] = ()) -> None:
        """Writes bytes, or copies a draft with its side files. All of them appear, or the old ones stay."""
        if isinstance(content, Path) and content.is_dir():
            with self.folder(output) as folder:
                shutil.copytree(content, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
            return
        places = [output.with_name(side.name) for side in sides]
        if not self._kept.issuperset(map(_real, places)):
            self.reserve(output, self._flags[_real(output)], places, _real(output) in self._kept)
        sources: dict[Path, bytes | Path] = dict(zip(map(_real, (*places, output)), (*sides, content), strict=True))
        staged = {final: _temporary(final) for final in sources}
        with _cleaning_up(output, staged.values()):
            with contextlib.ExitStack() as stack:
                for final, source in sources.items():
                    _fill(stack.enter_context(_unnamed_until_whole(staged[final])), source)
            for final in self._kept & staged.keys():
                os.utime(staged[final], (time.time() - 1,) * 2)  # so that the stamp does not lie in the future
                os.utime(staged[final], ns=(_stamp(output, final, staged[final]),) * 2)
            _swap(staged)

    @contextlib.contextmanager
    def folder(self, output: StrPath) -> Iterator[Path]:
        """Yields a temporary folder, which becomes the output only if the block ends without error."""
        temporary = _temporary(final := _real(output))
        with _cleaning_up(output, [temporary]):
            temporary.mkdir()
            yield temporary
            if final.is_dir():  # It is empty, and Windows renames nothing onto a folder.
                final.rmdir()
            temporary.replace(final)


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _temporary(beside: Path) -> Path:
    return beside.with_name(f".tracer-{secrets.token_hex(6)}")


def _stamp(output: Path, final: Path, file: Path) -> int:
    """Returns the modification time that marks a file as ours: its microseconds are a checksum of names and size.

    The mark needs no extra file and no room in the format. Whoever else writes the file sets another time.
    """
    seconds, size = file.stat().st_mtime_ns // 10**9, file.stat().st_size
    checksum = zlib.crc32(os.fsencode(f"{output.name}/{final.name}/{size}/{seconds}"))
    return seconds * 10**9 + (1 + checksum % 999_999) * 1000


def _fill(draft: Path, source: bytes | Path) -> None:
    if isinstance(source, Path):
        shutil.copyfile(source, draft)
    else:
        draft.write_bytes(source)
    with draft.open("r+b") as stream:
        os.fsync(stream.fileno())


def _swap(staged: Mapping[Path, Path]) -> None:
    """The model comes last, and the old one leaves first, so no model ever lies beside another's weights."""
    for final in filter(Path.exists, staged):
        shutil.copymode(final, staged[final])
    aside = {final: _temporary(final) for final in reversed(list(staged)) if len(staged) > 1 and final.exists()}
    try:
        for final, old in aside.items():
            final.replace(old)
        for final, new in staged.items():
            new.replace(final)
    finally:
        # A signal can come between any two steps, so the files themselves tell how far it got.
        is_done = not any(map(Path.exists, staged.values()))
        for final, new in staged.items():
            if not is_done and not new.exists():
                final.unlink()
            if final in aside and aside[final].exists():
                aside[final].unlink() if is_done else aside[final].replace(final)


@contextlib.contextmanager
def _cleaning_up(output: StrPath, temporaries: Iterable[Path]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = WRITE_FAULTS.get(error.errno or 0)
        advice = "Make room there, or choose another place." if cause else "Choose a place that you may write to."
        raise MachineFault(f"Cannot write {output}: {cause or error.strerror or error}. {advice}") from None
    finally:
        for path in temporaries:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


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
