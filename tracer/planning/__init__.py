"""Chooses what to keep in float. Written against tracer.core.protocols: it knows no backend."""
