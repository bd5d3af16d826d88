"""Writes a checkpoint's tensors without holding them: each waits in a mapped file until its shard is written."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

SHARD_BYTES = 4 * 10**9


class Shards(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._spool = folder, self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._places: dict[str, tuple[int, int, torch.dtype, torch.Size]] = {}

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            start = self._spool.seek(self._spool.tell() + -self._spool.tell() % 8)
            self._spool.write(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            self._places[name] = start, tensor.nbytes, tensor.dtype, tensor.shape

    def write(self) -> int:
        """Returns the size of the files."""
        from safetensors.torch import save_file

        self._spool.flush()
        mapped, shards, room = np.memmap(self._spool, np.uint8, "c"), list[dict[str, torch.Tensor]](), 0
        for name, (start, size, dtype, shape) in sorted(self._places.items()):
            if size > room or not shards:
                shards.append({})
                room = SHARD_BYTES
            shards[-1][name] = torch.from_numpy(mapped[start : start + size]).view(dtype).reshape(shape)
            room -= size
        numbers = [f"-{at:05}-of-{len(shards):05}" for at in range(1, len(shards) + 1)] if len(shards) > 1 else [""]
        files = [self._folder / f"model{number}.safetensors" for number in numbers]
        for shard, file in zip(shards, files, strict=True):
            save_file(shard, file, {"format": "pt"})
        if len(shards) > 1:
            places = {name: file.name for shard, file in zip(shards, files, strict=True) for name in shard}
            index = {"metadata": {"total_size": sum(place[1] for place in self._places.values())}, "weight_map": places}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8")
        return sum(file.stat().st_size for file in files)
