"""The parts of `tracer sweep`."""
