"""Every tuned number of the analysis. Where no reason is given, the value is a judgement and not a measured optimum.

Each heading says what its numbers trade off.
"""

from typing import NamedTuple


class Round(NamedTuple):
    samples: int  # that a candidate has been run on after it
    places: int | None = None
    floor: float = 0.0  # a candidate under this share of the leader's impact drops out
    share: float = 1.0  # of all candidates, the most that get a place, unless the last round has more

    def within(self, samples: int) -> "Round":
        """Returns the round for data that affords only so many samples. Its places shrink with them."""
        if samples >= self.samples:
            return self
        return self._replace(
            samples=samples,
            places=self.places and max(self.places * samples // self.samples, min(self.places, FEWEST_PLACES)),
        )


# The samples that units are measured on. More cost time; the worst are always among them.
# Each value tests its unit, so a few large samples serve as well as many small ones.
UNIT_SAMPLES, UNIT_WORK = 2, 20_000_000  # at least so many, or so many values in all taps
UNIT_TOKENS, TEXT_SAMPLES = 256, 4  # a language model takes so many tokens, if no more than so many samples hold them
TEXT_BATCH_TOKENS, TEXT_BATCH_VALUES = 512, 2**25  # in a batch of short windows, and in its largest tap
RANDOM_SAMPLES = 2  # of those, up to half
SURVEY_PAYS = 1.5  # with so many times that, two runs of all samples cost less than measuring the rest at six runs each
LARGE_MODEL_BATCH = 64  # a model whose usual batch is no larger gains little from batches

# Screening. More samples and places cost time; fewer miss a fault that only some samples show.
CHEAP_SCAN = 1_000_000_000  # values in all taps x samples x candidates, up to which an exact scan takes about a second
CHEAP_BATCHES = 64  # with more, as in a long run of steps, the calls take the time, however few the values
ROUND_WORK = 100_000_000  # the same product for about a tenth of a second: small samples count as one up to this
PICKED_SAMPLES, CLOSE_LOOK_SAMPLES = 4, 2  # the worst, which go first; those of them on which causes are looked for
BLOCK_SAMPLES = 1  # on which the blocks of a large model are measured
MOST_BLOCKS = 64  # that are measured unasked
ODD_SAMPLE, MOST_ODD_SAMPLES = 4, 4  # a sample with so many times the error of other bad ones goes first; how many do
MOST_SCREENED = 300  # units; beyond that they are tested in groups first
FIRST_GROUPS, KEPT_GROUPS = 96, 32  # how many such groups there are, and how many are split further
# Many candidates stay in the early rounds: a mask fault shows only in padded samples, and on two samples one of
# DistilBERT's six came 21st of 150. The last round has more places than a report shows, so that all units there are
# compared on the same samples.
TRACE_ROUNDS = (
    Round(1),
    Round(CLOSE_LOOK_SAMPLES, 32, 0.001, 1 / 3),
    Round(PICKED_SAMPLES, 24, 0.01, 1 / 5),
    Round(12, 16, 0.03),
)
FEWEST_PLACES = 12  # that a round shrinks to
SCREENED_ANYWAY, SCREENED_SHARE = 6, 1 / 8  # past so many samples, a trial takes at most this share of all
# Wider, since a plan may need dozens of cheap fixes. Its floor drops only what has no impact at all.
PLAN_ROUNDS = (Round(2), Round(8, 56, 1e-30), Round(20, 16, 1e-30))
# With gradients: the tokens that order all units, and that the leaders are then measured on. On SmolLM2-135M, either
# half of 2,048 tokens gave the same first two, and six of the same first eight.
ESTIMATE_TOKENS, LEADER_TOKENS, LEADERS = 1024, 512, 8
CLOSE_LOOK_TOKENS = 256  # of those, on which causes are looked for
BLOCK_SHARE = 0.4  # of the units; a scope with more is no block, and is opened

# Kernel mismatches. Lower blames a correct kernel for its ties; higher misses a truncating one.
FLOAT_NOISE = 2e-5  # rel-L2 between two correct FP32 kernels that add in different orders
TIE_STEPS = 1.5  # a tie moves a value by one step, and so does QLinearSoftmax
BIASED_SHARE, BIASED_EXCESS = (
    0.3,
    0.1,
)  # mean squared steps off the emulation, and further off golden; truncation has 0.5
BIASED_VALUES = 100  # with fewer, that share may be chance
FLOAT_MISMATCH = 0.4  # distance from the emulation, as a share of the format's own error
FLOAT_EXCESS = 1.21  # squared error over the emulation's: a tenth more in rel-L2
SPARE_EXCESS, SPARE_SCATTER = 0.4, 8  # a further rounding adds about a third to that, and scatter / sqrt(values)
# A kernel of an accelerator this near to the emulation, in rel-L2, is held to the share of a format's finding. On
# healthy models Qualcomm's HTP is off by up to 0.0012 in fp16 (Softmax) and 0.008 in 16-bit integers (MatMul).
APPROXIMATION = 0.02
GRAPH_SHARE = 0.1  # of the squared mismatch, which the target's own graph must show to be blamed

# Which faults are findings. Lower buries the main fault among small ones; higher drops a second real fault.
MISMATCH_FINDING, SUSPECT, FORMAT_FINDING = (
    0.05,
    0.15,
    0.5,
)  # shares of the tolerance: to report, to diagnose, to report
MOST_SUSPECTS = 16  # units that are diagnosed
MEMBER, MINOR = 0.2, 0.1  # least impact beside a finding's first unit, and beside the worst finding
NEIGHBOUR_HOPS = 2  # units so near each other may share a fault
SPREAD_LEADERS, SPREAD_SHARE = 5, 0.5  # where no unit stands out: the most to name, and their least share of the first
UNEXPLAINED = 3  # an error so many times that of its parts has a fault that none of them shows
# Two correct runs that round in other places differ in their error by well under this factor.
REPRODUCED = 2  # the target's error over the emulation's, up to which the format explains it
OPTIMIZER_FACTOR = 2  # error with graph optimizations over error without, to blame them
OPTIMIZER_SHARE = 0.25  # of the error, which kernels must cause for that to be tried
MOST_FUSION_FAULTS = 4  # that are searched for; each costs a load of the model for every halving of the units
TRACING_SHIFT, BATCH_SHIFT = 1e-5, 1e-4  # rel-L2 above FP32 noise, by running unit by unit and by another batch size
# As Sun et al. define massive activations: above 100, and a thousand times the median. A mask is larger still.
MASSIVE, MASSIVE_RATIO, MASSIVE_GROWTH, MASK_SIZE = 100, 1000, 2, 1e8
NEAR_OVERFLOW = 0.5  # of fp16's largest value

# Causes. Looser names a cause that is not there; stricter falls back on "resolution".
TELLING = 0.8  # of a unit's squared impact; samples that carry so much are enough to find its cause
LOOKED_AT_VALUES = 2**23  # of a weight, at once; the statistics take some fifteen times their memory
CONFIRMED = 0.6  # of the impact, which rounding only the values of a region must cause
DECIDED = 0.5  # of the impact, the most that may be left with FP32's decisions, for a flipped one to be the cause
HELPS = 0.5  # of the error, the most that advice may leave when it is tried
COARSE_GROUP = 8  # a group's step over the typical one's; the largest of a bell curve's groups has about 2
NARROWED = 99.9  # the percentile that is tried as a range
USUAL_ERROR = 0.03  # rel-L2 of a unit in 8 bits
MAGNIFIED, AMPLIFIED = 3, 5  # impact over local error: small channels matter, and amplification is the cause
STILL_MASKS = 30  # a softmax makes 1e-13 of a score that is so far below the rest
UNEVEN_QUARTER, UNEVEN_FEW = 4, 16  # the largest weight channel over the lower quartile, and over the lowest 5%
# Shares of the range and not steps, so that few bits are not taken for outliers.
TINY, SMALL, MODEST = 1 / 512, 1 / 64, 1 / 16
CRUSHED_SMALL, CRUSHED_TINY = 0.4, 0.15  # shares of the values; a bell curve has a tenth under SMALL
GAP_TINY, GAP_OF_MODEST = 0.02, 0.8  # there is a gap where so many values are tiny, of all and of the modest ones
MASK_SHARE, MASK_SPREAD = 0.005, 0.02  # a mask is so many values, equal within so much of their mean
LARGE_CHANNEL, CHANNEL_GAP = 1 / 8, 5  # of the peak; and a typical large channel over a typical small one
SMALL_CHANNELS, IN_SMALL_CHANNELS = 0.1, 0.6  # least share of channels that are small, and of small values in them
OUTLIER_CHANNELS = 0.08  # a smaller share of large channels are outliers, a larger one a second range
SPIKY = 0.7  # large channels with this share of small values only hold stray spikes
FLUSHED_PROBABILITIES, UNIT_RANGE = 0.5, 0.01  # the share that becomes 0, in a range that ends so near to 1

# Variants of the arithmetic. Looser names an arithmetic by chance; more units cost many runs.
VARIANT_EXPLAINS, VARIANT_SETTLES = 0.35, 0.1  # of the mismatch, the most that may be left: to name it, to stop
VARIANT_BETTER, VARIANT_SAME = 0.7, 1e-3  # of the best so far; and the rel-L2 that is the same result beside a NaN
DOUBTFUL, MOST_VARIANT_UNITS = 0.2, 6  # a mismatch worth trying, as a share of the format's error; units of a finding

# A plan's evidence. More candidates and samples find cheaper plans, and take longer.
ALLOCATION_TOKENS, ALLOCATION_SAMPLES = 4096, 8  # that judge each width: by gradients, and else by a run of its own
PLAN_EXACT_SAMPLES, RANGE_SAMPLES, EXPLAINING_SAMPLES = 64, 32, 2  # for an exact scan, for new ranges, for causes
MOST_WEIGHTS, MOST_ACTIVATIONS, MOST_EXPLAINED = 96, 24, 64  # groups that are offered remedies, and a cause
REMEDY_LEAVES, RANGE_LEAVES = 0.9, 0.5  # of the impact, at most; a narrower range may clip other samples
FORMAT_SHARE = 0.7  # of a group's impact, about half its squared error, for rounding and not the kernel to be the cause
