"""Targets that serve both front ends: callbacks and dump folders, and an export as the target of its source."""
