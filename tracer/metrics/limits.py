"""What counts as lost, for each task. docs/tasks.md lists these limits for users."""

TOLERANCE = 0.05  # the rel-L2 of ordinary 8-bit noise; the limits below are as bad, and scale with its square
KL = 0.05  # nats; llama.cpp's Q4_K_M is at 0.03 on Llama-3-8B, and its Q2_K at 0.45
COSINE_DISTANCE = 0.01
UNMATCHED = 0.1  # a box near the threshold comes and goes with any noise
AGREEMENT = 0.97
# A trained classifier is judged by its answers first. Its KL also counts a confidence that nobody may read.
CLASS_KL_FACTOR = 4
CHANCE = 0.1  # a model with just that agreement gets so many flips in this share of data sets

# Multiples of the tolerance, for what a pooled error hides.
TYPICAL_SAMPLE = 2
WORST_SAMPLE = 10
SMALL_CHANNEL = 0.1  # a small channel always carries more of the noise; under this it counts as healthy

# Trained classifiers and language models have 0.5 to 0.95: one less their entropy, as a share of the most there can be.
DECISIVE = 0.4
CLEAR_WINNER = 1.5  # its lead, in standard deviations of the other scores; random scores have about 0.5
MASKED_LOGIT = 1e3  # a score this far under the best is a mask
