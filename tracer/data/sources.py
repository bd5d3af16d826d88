"""From whatever a user gives as data to a Dataset."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import describe_failure, function_file, is_function_reference, load_function, require_file
from tracer.core.protocols import InputSpec
from tracer.data.arrays import RawFeed, is_array
from tracer.data.audio import AUDIO_SUFFIXES
from tracer.data.datasets import Dataset, Sampling
from tracer.data.feeds import Feeds, as_feed
from tracer.data.fitting import match_inputs
from tracer.data.folders import FolderFiles, files_in, kinds_of, natural_order
from tracer.data.images import IMAGE_SUFFIXES, PlainImages
from tracer.data.raw import Processor, load_audio, load_images, load_text
from tracer.data.readers import MAX_UNPACKED_BYTES, READERS, read_file
from tracer.data.stacked import Stacked
from tracer.data.tables import is_label_name
from tracer.data.text import TEXT_SUFFIXES, TextFile

MAX_STREAMED_FEEDS = 100_000


def load_data(
    source: Any,
    specs: Sequence[InputSpec],
    *,
    samples: int | Sampling | None = None,
    processor: Callable[[], Processor] | None = None,
    context: int | None = None,
    plain_images: Callable[[], PlainImages | None] = lambda: None,
) -> Dataset:
    """Returns samples of `source`, checked and fitted to the model's inputs. docs/data.md lists the forms.

    With no `specs`, the arrays are taken under the names that they come with. `processor` is called for text or
    images only, and for images only if there are no `plain_images`.
    """
    specs, sampling = tuple(specs), samples if isinstance(samples, Sampling) else Sampling(samples)
    if isinstance(source, Dataset):
        return source.take(sampling)
    if is_function_reference(source):
        return _from_function(os.fspath(source), specs, sampling)
    if not isinstance(source, str | os.PathLike):
        return _from_object(source, specs, sampling, "the data")
    label, path = os.fspath(source), Path(os.path.expanduser(source))
    if not label:
        raise InputError("The path of the data is empty. Name a file or a folder.")
    if processor is not None and is_text(path):
        file = TextFile(require_file(path, "data file"))
        # This comes first, so that a table of numbers is not told to find a tokenizer.
        has_labels = not file.is_plain and any(one.label for one in file.passages)
        data = load_text(file, specs, sampling, processor(), context)
        return replace(data, label=label, paths=(path,), has_labels=has_labels)
    if processor is not None and (images := images_in(path)):
        plain = plain_images()
        data = load_images(images.samples, specs, sampling, (plain or processor()).image, label)
        notes = (*data.notes, *([plain.note] if plain else []), *images.notes(label, "image"))
        return replace(data, paths=(path,), files=images.samples, notes=notes)
    if processor is not None and (clips := clips_in(path)):
        data = load_audio(clips.samples, specs, sampling, processor(), label)
        return replace(data, paths=(path,), files=clips.samples, notes=(*data.notes, *clips.notes(label, "audio")))
    if os.path.isdir(path):
        return replace(_from_folder(path, specs, sampling, label), paths=(path,))
    if path.suffix.lower() == ".py":
        raise InputError(f"{label} is a Python file. Name the function that yields the feeds: {label}:function.")
    return replace(_from_object(read_file(path), specs, sampling, label), paths=(path,))


def is_text(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(TEXT_SUFFIXES)


def is_raw(source: Any) -> bool:
    """Whether a processor must make the model's inputs from it."""
    return is_text(source) or bool(images_in(source) or clips_in(source))


def images_in(source: Any) -> FolderFiles | None:
    return files_in(source, IMAGE_SUFFIXES)


def clips_in(source: Any) -> FolderFiles | None:
    is_one = isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(AUDIO_SUFFIXES)
    return FolderFiles([Path(os.path.expanduser(source))], []) if is_one else files_in(source, AUDIO_SUFFIXES)


def _choose(store: Stacked | Feeds, sampling: Sampling, label: str, *, complete: bool = True) -> Dataset:
    data = Dataset(label, store, tuple(range(store.count)), store.count if complete else None).take(sampling)
    store.check(data.positions)
    cut = [] if complete else [f"{label} is a stream, so its first samples are used, and not some from all over it."]
    return replace(data, notes=(*store.notes, *data.notes, *cut))


def _from_function(reference: str, specs: Sequence[InputSpec], sampling: Sampling) -> Dataset:
    function, file = load_function(reference), function_file(reference)
    try:
        return replace(_from_object(function(), specs, sampling, reference), paths=(file,))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{reference} failed with {describe_failure(error, file)}. It must take no arguments and yield feeds."
        ) from error


def _from_folder(folder: Path, specs: Sequence[InputSpec], sampling: Sampling, label: str) -> Dataset:
    try:
        entries = sorted(
            (entry.absolute() for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_order
        )
    except OSError as error:
        raise InputError(f"The data folder {folder} cannot be read: {error.strerror}. Check its rights.") from None
    tensor_sets = [entry for entry in entries if entry.name.startswith("test_data_set") and entry.is_dir()]
    if tensor_sets or any(entry.match("input_*.pb") for entry in entries):
        return _choose(Feeds(tensor_sets or [folder.absolute()], specs, label), sampling, label)
    files = [entry for entry in entries if entry.suffix.lower() in READERS and not entry.is_dir()]
    if any(file.suffix.lower() != ".json" for file in files):  # beside arrays, a JSON file describes them
        files = [file for file in files if file.suffix.lower() != ".json"]
    if not files:
        raise InputError(
            f"The data folder {folder} holds no feeds, images or audio. Save one feed a file, as {', '.join(READERS)}."
        )
    by_stem = {file.stem.casefold(): file for file in files if file.suffix.lower() == ".npy"}
    if specs and len(by_stem) == len(files) and all(spec.name.casefold() in by_stem for spec in specs):
        arrays = {spec.name: read_file(by_stem[spec.name.casefold()]) for spec in specs}  # one file an input
        return _choose(Stacked(arrays, specs, label), sampling, label)
    files = [file for file in files if not is_label_name(file.stem)] or files
    data = replace(_choose(Feeds(files, specs, label), sampling, label), files=files)
    if skipped := sorted(set(entries) - set(files)):
        note = f"{len(skipped)} of the entries in {label} are not feeds and were skipped: {kinds_of(skipped)}."
        return replace(data, notes=(*data.notes, note))
    return data


def _from_object(source: Any, specs: Sequence[InputSpec], sampling: Sampling, label: str) -> Dataset:
    if isinstance(source, Mapping) or is_array(source) or _is_one_feed(source, specs):
        return _choose(Stacked(as_feed(source, label), specs, label), sampling, label)
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)  # It refuses an index.
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not (is_stream or isinstance(source, bytes)):
        chosen = sampling.positions(len(source))  # It is a list, or a PyTorch Dataset.
        feeds, _ = _collect((source[at] for at in chosen), specs, None, label, count_rows=False)
        return replace(_choose(Feeds(feeds, specs, label), Sampling(), label), total=len(source), origins=chosen)
    is_loader = hasattr(source, "collate_fn") and getattr(source, "batch_sampler", None) is not None
    feeds, complete = _collect(_iterate(source, label), specs, sampling.count, label, count_rows=is_loader)
    joined = _join(feeds) if is_loader else None
    store = Feeds(feeds, specs, label) if joined is None else Stacked(joined, specs, label)
    return _choose(store, sampling if complete else replace(sampling, in_order=True), label, complete=complete)


def _is_one_feed(source: Any, specs: Sequence[InputSpec]) -> bool:
    """A tuple of arrays is the model's arguments; a list of arrays is feeds, unless the model takes several."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if any(isinstance(item, Mapping | tuple) for item in source):
        return False
    if is_array(source[0]):
        return len(specs) > 1 or (isinstance(source, tuple) and (len(source) == 1 or not specs))
    return not (isinstance(source[0], list) and any(map(is_array, source[0])))


def _iterate(source: Any, label: str) -> Iterator[Any]:
    if hasattr(source, "get_next"):  # ONNX Runtime's CalibrationDataReader, perhaps used up by the quantizer
        if hasattr(source, "rewind"):
            source.rewind()
        return itertools.takewhile(lambda feed: feed is not None, (source.get_next() for _ in itertools.count()))
    if isinstance(source, Iterable) and not isinstance(source, str | bytes):
        return iter(source)
    raise InputError(
        f"{label} gives a {type(source).__name__}, which is not data. Give a path, an array, a dict of arrays by "
        "input name, or an iterable of such feeds."
    )


def _collect(
    items: Iterator[Any], specs: Sequence[InputSpec], samples: int | None, label: str, *, count_rows: bool
) -> tuple[list[dict[str, np.ndarray]], bool]:
    """The feeds of a stream, and whether it ended. They are copies, since a stream may reuse its buffers."""
    feeds: list[dict[str, np.ndarray]] = []
    held = rows = 0
    for item in items:
        if samples is not None and (rows if count_rows else len(feeds)) >= samples:
            return feeds, False
        if len(feeds) == MAX_STREAMED_FEEDS or held > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{label} passes the limit of {MAX_STREAMED_FEEDS:,} feeds or {MAX_UNPACKED_BYTES >> 30} GiB for a "
                "stream. Limit the samples, or save the feeds in a folder."
            )
        where = f"feed {len(feeds)} of {label}"
        feeds.append(
            {spec.name: np.array(array[...]) for spec, array in match_inputs(as_feed(item, where), specs, where)}
        )
        held += sum(array.nbytes for array in feeds[-1].values())
        rows += next((len(array) for array in feeds[-1].values() if array.ndim), 1)
    if not feeds:
        raise InputError(
            f"{label} gave no feeds. If it is a reader or a generator that was used before, make a new one."
        )
    return feeds, True


def _join(batches: Sequence[dict[str, np.ndarray]]) -> RawFeed | None:
    """A loader's batches as one array an input, unless their shapes differ."""
    layouts = {tuple((name, array.ndim, array.shape[1:]) for name, array in batch.items()) for batch in batches}
    if len(layouts) > 1 or any(len({array.shape[:1] for array in batch.values()} | {()}) != 2 for batch in batches):
        return None
    if any(array.ndim == 0 for array in batches[0].values()):
        return None
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
