"""Channels, or concatenated parts, of very different size share one scale."""

from collections.abc import Iterator

from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues


class MixedRanges(Cause):
    name = "mixed_ranges"
    title = "Large and small channels share one scale"
    remedies = {
        "": "Leave this tensor in float or give it 16 bits, or even out the channels by moving their factors into the "
        "weights around it (equalization).",
        ": 16 bits": "Leave this tensor in float, or even out the channels by moving their factors into the weights "
        "around it (equalization).",
        "joined": "Leave the concatenated tensor in float, with any Reshape or Transpose after it. Or return the "
        "parts as separate outputs, or scale them to one range before the Concat.",
    }

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if not (channels := values.large_channels):
            return
        if values.is_joined or (channels.share >= thresholds.OUTLIER_CHANNELS and not channels.are_spiky):
            yield Symptom(channels.evidence, "joined" if values.is_joined else "channels", channels.figures)
