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
        "joined": "Leave the joined tensor, and what only moves it on, in float. Or return the parts as separate "
        "outputs, or bring them to one range before they are joined.",
    }

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if not (channels := values.large_channels):
            return
        if values.is_joined or (channels.share >= thresholds.OUTLIER_CHANNELS and not channels.are_spiky):
            yield Symptom(channels.evidence, "joined" if values.is_joined else "channels", channels.figures)
