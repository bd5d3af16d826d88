"""The data of each kind of report."""
