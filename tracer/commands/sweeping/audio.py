"""A model's audio as WAV files, with metrics for each sample."""

import io
import math
import wave
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from reports.records.sweep import Clip
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, Batch
from tracer.core.writer import Writer

_FRAME = 1024
_FLOOR = 1e-8  # of the spectrum's peak: 80 dB under it, nothing is heard
_FULL_SCALE = 2**15 - 1


@dataclass(frozen=True)
class Recorder:
    writer: Writer
    folder: Path
    sample_rate: int

    def path(self, sample: int, stem: str) -> Path:
        return self.folder / f"{sample:03d}-{stem}.wav"

    def record(self, stem: str, clips: list[Clip], batch: Batch, golden: Arrays, got: Arrays) -> None:
        """Writes each sample's file, and adds its metrics to `clips`."""
        samples = batch.origins
        name = _audio_output(golden, len(samples))
        wanted, sounds = (_sounds(side.get(name), len(samples)) or [] for side in (golden, got))
        for sample, expected, sound in zip(samples, wanted, sounds, strict=False):
            path = self.path(sample, stem)
            # Both sides get FP32's gain, so that a louder target sounds louder.
            self._write(path, sound / max(1.0, float(np.abs(expected[np.isfinite(expected)]).max(initial=0))))
            clips.append(_clip(sample, path, expected, sound))

    def _write(self, path: Path, sound: np.ndarray) -> None:
        codes = np.rint(np.clip(np.nan_to_num(sound), -1, 1) * _FULL_SCALE).astype(np.int16)
        with wave.open(content := io.BytesIO(), "wb") as file:
            file.setparams((codes.shape[1], 2, self.sample_rate, 0, "NONE", ""))
            file.writeframes(codes.tobytes())
        self.writer.write(path, content.getvalue())


def _audio_output(outputs: Arrays, count: int) -> str:
    lengths = {name: len(sounds[0]) for name, value in outputs.items() if (sounds := _sounds(value, count))}
    if not lengths:
        shapes = ", ".join(f"{name} {np.shape(value)}" for name, value in outputs.items())
        raise InputError(
            f"No output looks like audio, which has one long axis and at most two channels: {shapes}. Leave out --wav."
        )
    return max(lengths, key=lengths.__getitem__)


def _sounds(value: Any, count: int) -> list[np.ndarray] | None:
    """For each sample, frames by channels."""
    if not isinstance(value, np.ndarray) or not (value.dtype.kind == "f" or value.dtype == np.int16):
        return None
    if count > 1 and value.shape[:1] != (count,):
        return None
    values = value.astype(np.float64) / (2**15 if value.dtype == np.int16 else 1)
    sounds = [np.atleast_2d(np.squeeze(one)) for one in (values if count > 1 else [values])]
    if sounds[0].ndim > 2 or min(sounds[0].shape) > 2:
        return None
    return [sound.T if sound.shape[1] > len(sound) or not sound.size else sound for sound in sounds]


def _clip(sample: int, path: Path, expected: np.ndarray, sound: np.ndarray) -> Clip:
    strays = int((~np.isfinite(sound)).sum())
    clip = Clip(sample=sample, path=str(path), length=len(sound), golden_length=len(expected), not_finite_count=strays)
    if strays or not sound.size:
        return clip
    clip = replace(clip, peak=float(np.abs(sound).max()), rms=float(np.sqrt(np.mean(sound**2))))
    if not np.isfinite(expected).all() or not expected.any():
        return clip
    ours, theirs = _spectrum(expected), _spectrum(sound)
    if ours.any():
        floor = _FLOOR * ours.max()
        decibels = 10 * np.log10(np.maximum(theirs, floor) / np.maximum(ours, floor))
        clip = replace(clip, spectrum_db=float(np.sqrt(np.mean(decibels**2))))
    if sound.shape != expected.shape:
        return clip
    rel_l2 = float(np.linalg.norm(sound - expected) / np.linalg.norm(expected))
    return replace(clip, rel_l2=rel_l2, snr_db=-20 * math.log10(rel_l2) if rel_l2 else None)


def _spectrum(sound: np.ndarray) -> np.ndarray:
    """Power by frequency, averaged over frames that overlap by half."""
    mono = np.pad(sound.mean(1), _FRAME // 2)
    frames = np.lib.stride_tricks.sliding_window_view(mono, _FRAME)[:: _FRAME // 2]
    return np.mean(np.abs(np.fft.rfft(frames * np.hanning(_FRAME))) ** 2, axis=0)
