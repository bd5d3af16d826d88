"""The target loses what the emulation does not, and nothing that was measured says why."""

from reports.records.released import Blame
from tracer.analysis.causes.cause import Cause


class Unknown(Cause):
    name = "unknown"
    title = "The format does not explain this error"
    remedies = {
        "": "Compare what the target and the model compute there: weights, scales, layout and the order of operations.",
        "stretch": "Compare what the device and the model compute there: weights, scales, layout and the order of "
        "operations. To narrow it down, dump the tensors inside it too.",
        "nowhere": "Check that the target was made from this model and gets the same inputs, and look at any nodes "
        "that are not aligned.",
    }
    blame: Blame = "unknown"
