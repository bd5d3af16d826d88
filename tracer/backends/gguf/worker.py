"""The only code that calls llama.cpp's C interface. It runs as a script, in a process that may crash.

The layouts of llama.cpp's parameter structs change between builds. So they are passed as opaque bytes, and only the
context's first three fields are set, which its getters then confirm, and the cache's types, which its log confirms.
"""

import ctypes as c
import mmap
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

_P, _I32, _I64, _SIZE = c.c_void_p, c.c_int32, c.c_int64, c.c_size_t
_F32 = _CPU = 0
_SHORTEST_CONTEXT = 256
_AROUND_CACHE_TYPES = [0, 0, 0, 0, 1, 1, 0, 0, 0, 0]  # two null pointers, F16 for keys and values, and two more


class _Params(c.Structure):
    _fields_ = (("words", c.c_uint32 * 256),)


class _Batch(c.Structure):
    _fields_ = (("count", _I32), ("tokens", _P), ("unused", _P * 4), ("wanted", _P))


class _GgmlParams(c.Structure):
    _fields_ = (("size", _SIZE), ("buffer", _P), ("no_alloc", c.c_bool))


class Library:
    def __init__(self, path: str, threads: int, cache_types: list[int]) -> None:
        name = Path(path).name
        beside = (Path(path).with_name(name.replace("llama", part)) for part in ("ggml", "ggml-base"))
        self._libraries = [c.CDLL(str(one)) for one in (Path(path), *beside) if os.path.exists(one)]
        self._threads, self._context, self._room = threads, None, 0
        self._cache_types = cache_types
        self._model = cache(self._load)
        self._loaded: tuple[Any, ...] = ()  # of the one weight that is held: its place in the file, and its parts
        # Homebrew keeps the backends in libexec. Given no folder, ggml looks where it was built to find them.
        folders = (Path(path).parent, *(Path(path).parent.with_name(name) for name in ("libexec", "bin")))
        for folder in (*map(os.fsencode, folders), None):
            if not self.call("ggml_backend_dev_by_type", _P, _CPU):
                self.call("ggml_backend_load_all_from_path", None, folder)
        self._device = self.call("ggml_backend_dev_by_type", _P, _CPU)
        if not self._device:
            raise RuntimeError("it has no CPU backend")
        self._cpu = self.call("ggml_backend_dev_backend_reg", _P, self._device)
        # BLAS would take long prompts in floats, and so hide what the kernels that generate text do.
        for at in reversed(range(self.call("ggml_backend_reg_count", _SIZE))):
            backend = self.call("ggml_backend_reg_get", _P, _SIZE(at))
            if backend.value != self._cpu.value:
                self.call("ggml_backend_unload", None, backend)
        self.call("llama_backend_init", None)
        self._backend = self.call("ggml_backend_dev_init", _P, self._device, None)
        if set_threads := self._extension("ggml_backend_set_n_threads", None, _P, c.c_int):
            set_threads(self._backend, threads)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        for library in self._libraries:
            if function := getattr(library, name, None):
                function.restype = result
                value = function(*arguments)
                return _P(value) if result is _P else value
        raise RuntimeError(f"this build has no {name}")

    def _extension(self, name: str, *signature: Any) -> Any:
        address = self.call("ggml_backend_reg_get_proc_address", _P, self._cpu, name.encode())
        return address and c.CFUNCTYPE(*signature)(address.value)

    def _features(self) -> set[bytes]:
        listed = self._extension("ggml_backend_get_features", c.POINTER(c.c_char_p), _P)
        pairs, names = listed(self._cpu) if listed else [None], list[bytes]()
        while name := pairs[2 * len(names)]:
            names.append(name)
        return set(names)

    def is_slow(self) -> bytes:
        """x86 kernels without AVX2 are thirty times slower."""
        features = self._features()
        return bytes([b"SSE3" in features and b"AVX2" not in features])

    def _load(self, path: str) -> Any:
        settings = self.call("llama_model_default_params", _Params)
        if not (model := self.call("llama_model_load_from_file", _P, os.fsencode(path), settings)):
            raise RuntimeError("it does not load the file")
        return model

    def _vocabulary(self, path: str) -> Any:
        return self.call("llama_model_get_vocab", _P, self._model(path))

    def load(self, path: str) -> bytes:
        self._model(path)
        return b""

    def tokenize(self, path: str, text: bytes, with_special: bool) -> bytes:
        tokens = (_I32 * (4 * len(text) + 16))()
        arguments = text, len(text), tokens, len(tokens), c.c_bool(with_special), c.c_bool(True)
        if (count := self.call("llama_tokenize", _I32, self._vocabulary(path), *arguments)) < 0:
            raise RuntimeError("it does not tokenize the text")
        return c.string_at(tokens, 4 * count)

    def spell(self, path: str, ids: bytes) -> bytes:
        pieces, piece = [], c.create_string_buffer(4096)
        for token in memoryview(ids).cast("i"):
            arguments = token, piece, len(piece), 0, c.c_bool(True)
            length = self.call("llama_token_to_piece", _I32, self._vocabulary(path), *arguments)
            pieces.append(piece.raw[: max(length, 0)])
        return b"".join(pieces)

    def _make_room(self, path: str, count: int) -> None:
        if self._context:
            self.call("llama_free", None, self._context)
        settings, room = self.call("llama_context_default_params", _Params), max(count, _SHORTEST_CONTEXT)
        settings.words[:3] = room, room, min(room, 512)  # n_ctx, n_batch, n_ubatch
        if self._cache_types:
            words, size = list(settings.words), len(_AROUND_CACHE_TYPES)
            places = [at for at in range(0, 64, 2) if words[at : at + size] == _AROUND_CACHE_TYPES]
            if len(places) != 1:
                raise RuntimeError("this build lays out the types of its cache in an unknown way")
            settings.words[places[0] + 4 : places[0] + 6] = self._cache_types
        self._room = 0
        self._context = self.call("llama_init_from_model", _P, self._model(path), settings)
        if not self._context:
            raise RuntimeError(f"it makes no context of {room} tokens")
        if min(self.call(name, c.c_uint32, self._context) for name in ("llama_n_ctx", "llama_n_batch")) < room:
            raise RuntimeError("this build lays out its context's settings in an unknown way")
        self.call("llama_set_n_threads", None, self._context, self._threads, self._threads)
        self._room = room

    def start(self, path: str, count: int) -> bytes:
        """With an empty cache for so many tokens."""
        if count > self._room:
            self._make_room(path, count)
        self.call("llama_memory_clear", None, self.call("llama_get_memory", _P, self._context), c.c_bool(True))
        return b""

    def _feed(self, ids: bytes, wanted: int) -> None:
        """The last `wanted` tokens get logits."""
        flags = (b"\1" * wanted).rjust(len(ids) // 4, b"\0")
        batch = _Batch(len(flags), c.cast(c.c_char_p(ids), _P), wanted=c.cast(c.c_char_p(flags), _P))
        if status := self.call("llama_decode", _I32, self._context, batch):
            raise RuntimeError(f"llama_decode returns {status}")

    def _logits(self, path: str, rows: int) -> Any:
        size = 4 * rows * self.call("llama_vocab_n_tokens", _I32, self._vocabulary(path))
        return (c.c_char * size).from_address(self.call("llama_get_logits", _P, self._context).value)

    def prefill(self, path: str, ids: bytes, wanted: int, with_logits: bool) -> Any:
        self.start(path, len(ids) // 4)
        self._feed(ids, wanted)
        return self._logits(path, wanted) if with_logits else b""

    def go_on(self, path: str, ids: bytes) -> Any:
        """Runs more tokens after those that are in the cache."""
        self._feed(ids, len(ids) // 4)
        return self._logits(path, len(ids) // 4)

    def decode(self, path: str, ids: bytes, count: int) -> Any:
        """The last `count` tokens run one by one."""
        self.start(path, len(ids) // 4)
        self._feed(ids[: -4 * count], 1)
        logits = bytearray()
        for at in range(len(ids) - 4 * count, len(ids), 4):
            self._feed(ids[at : at + 4], 1)
            logits.extend(self._logits(path, 1))
        return logits

    def generate(self, path: str, ids: bytes, most: int) -> bytes:
        self.start(path, len(ids) // 4 + most)
        greedy, tokens = self.call("llama_sampler_init_greedy", _P), list[int]()
        try:
            while len(tokens) < most and not (tokens and self._stops_at(path, tokens[-1])):
                self._feed(bytes(_I32(tokens[-1])) if tokens else ids, 1)
                tokens.append(self.call("llama_sampler_sample", _I32, greedy, self._context, -1))
        finally:
            self.call("llama_sampler_free", None, greedy)
        return bytes((_I32 * len(tokens))(*tokens))

    def _stops_at(self, path: str, token: int) -> bool:
        return self.call("llama_vocab_is_eog", c.c_bool, self._vocabulary(path), token)

    def stop_ids(self, path: str) -> bytes:
        count = self.call("llama_vocab_n_tokens", _I32, self._vocabulary(path))
        found = [token for token in range(count) if self._stops_at(path, token)]
        return bytes((_I32 * len(found))(*found))

    def _new_context(self) -> Any:
        return self.call("ggml_init", _P, _GgmlParams(2**14, None, True))

    def _matrix(self, context: Any, kind: int, rows: int, width: int) -> Any:
        return self.call("ggml_new_tensor_2d", _P, context, kind, _I64(width), _I64(rows))

    def _weight(self, *place: Any) -> tuple[Any, bytes]:
        """Returns it and the name of its buffer. All of a model's together would take as much memory as its file."""
        if self._loaded and self._loaded[0] != place:
            (*_, buffer, context), self._loaded = self._loaded, ()
            self.call("ggml_backend_buffer_free", None, buffer)
            self.call("ggml_free", None, context)
        self._loaded = self._loaded or (place, *self._load_weight(*place))
        return self._loaded[1], self._loaded[2]

    def _load_weight(self, path: str, offset: int, kind: int, rows: int, width: int) -> tuple[Any, ...]:
        """In the first buffer that has a kernel for it, as llama.cpp chooses: those that repack weights come first."""
        more = self._extension("ggml_backend_dev_get_extra_bufts", c.POINTER(_P), _P)
        extras, places = more(self._device) if more else [None], list[Any]()
        while extras[len(places)]:
            places.append(_P(extras[len(places)]))
        for place in (*places, self.call("ggml_backend_dev_buffer_type", _P, self._device)):
            context = self._new_context()
            weight = self._matrix(context, kind, rows, width)
            buffer = self.call("ggml_backend_alloc_ctx_tensors_from_buft", _P, context, place)
            product = self.call("ggml_mul_mat", _P, context, weight, self._matrix(context, _F32, 512, width))
            if self.call("ggml_backend_dev_supports_op", c.c_bool, self._device, product):
                size = self.call("ggml_nbytes", _SIZE, weight)
                with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self.call(
                        "ggml_backend_tensor_set", None, weight, data[offset : offset + size], _SIZE(0), _SIZE(size)
                    )
                return weight, self.call("ggml_backend_buft_name", c.c_char_p, place), buffer, context
            self.call("ggml_backend_buffer_free", None, buffer)
            self.call("ggml_free", None, context)
        raise RuntimeError("it has no CPU kernel for this type")

    def kernel(self, *weight: Any) -> bytes:
        return self._weight(*weight)[1]

    def multiply(self, x: bytes, path: str, offset: int, kind: int, rows: int, width: int) -> Any:
        weight, count = self._weight(path, offset, kind, rows, width)[0], len(x) // 4 // width
        context = self.call("ggml_init", _P, _GgmlParams(2**20, None, True))
        inputs = self._matrix(context, _F32, count, width)
        product, graph = (
            self.call("ggml_mul_mat", _P, context, weight, inputs),
            self.call("ggml_new_graph", _P, context),
        )
        self.call("ggml_build_forward_expand", None, graph, product)
        buffer = self.call("ggml_backend_alloc_ctx_tensors", _P, context, self._backend)
        self.call("ggml_backend_tensor_set", None, inputs, x, _SIZE(0), _SIZE(len(x)))
        status = self.call("ggml_backend_graph_compute", c.c_int, self._backend, graph)
        result = c.create_string_buffer(4 * count * rows)
        self.call("ggml_backend_tensor_get", None, product, result, _SIZE(0), _SIZE(len(result)))
        self.call("ggml_backend_buffer_free", None, buffer)
        self.call("ggml_free", None, context)
        if status:
            raise RuntimeError(f"its graph ends with the status {status}")
        return result

    def quantize(self, values: bytes, kind: int, width: int, importance: bytes | None) -> Any:
        rows = len(values) // 4 // width
        result = c.create_string_buffer(rows * self.call("ggml_row_size", _SIZE, kind, _I64(width)))
        self.call("ggml_quantize_chunk", _SIZE, kind, values, result, _I64(0), _I64(rows), _I64(width), importance)
        return result


def serve() -> None:
    """An answer is a pickled length and so many bytes, or the pickled words of an error."""
    path, threads, *cache_types = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "wb")
    library = cache(lambda: Library(path, int(threads), [int(kind) for kind in cache_types]))
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(library(), name)(*arguments)
        except (RuntimeError, OSError) as error:
            pickle.dump(str(error), answers)
        else:
            pickle.dump(len(answer), answers)
            answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    serve()
    os._exit(0)
