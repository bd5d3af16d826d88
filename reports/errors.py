"""The error that this package raises on purpose."""


class ReportError(ValueError):
    """A stored report that cannot be read, or a part that a report does not have. Names the fix."""
