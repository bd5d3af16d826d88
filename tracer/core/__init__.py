"""What every other package builds on: protocols, errors, progress and safe files."""
