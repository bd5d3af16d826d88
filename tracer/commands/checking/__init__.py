"""Gates for CI: one pair, or a suite of them, against goals."""
