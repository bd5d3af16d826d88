"""Users' inputs and labels, in whatever form they come, made to fit a model."""

from tracer.data.datasets import Dataset, Sampling
from tracer.data.labels import labels_for, load_labels
from tracer.data.sources import load_data
from tracer.data.synthetic import parse_shapes, random_data

__all__ = ["Dataset", "Sampling", "labels_for", "load_data", "load_labels", "parse_shapes", "random_data"]
