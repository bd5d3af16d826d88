"""Audio clips as users save them, at the rate that a model takes."""

from pathlib import Path

import numpy as np

from tracer.core.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".au", ".m4a", ".aac")
MAX_SECONDS = 600
_SHORTEST_SECONDS = 0.05  # two frames of any speech model


def read_audio(file: Path, rate: int) -> np.ndarray:
    """As one channel of float32."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:
        raise InputError(
            f"Audio needs a package that cannot be imported ({error}). Run: pip install soundfile soxr"
        ) from None
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as clip:
            if clip.frames > MAX_SECONDS * clip.samplerate:
                raise InputError(f"{file} passes the limit of {MAX_SECONDS} seconds for a clip. Cut it into parts.")
            values = soxr.resample(clip.read(dtype="float32", always_2d=True).mean(1), clip.samplerate, rate)
    except (OSError, soundfile.SoundFileError) as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(f"The clip {file} cannot be read ({reason}). Save it as WAV, FLAC, MP3 or Ogg.") from None
    if len(values) < _SHORTEST_SECONDS * rate or not np.isfinite(values).all():
        raise InputError(f"The clip {file} is empty, or holds values that are not finite. Remove it.")
    return values
