"""Quantized checkpoints, read from their files and run as a server runs them. No loader of their makers is used."""
