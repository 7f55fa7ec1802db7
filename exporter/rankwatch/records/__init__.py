"""Typed records, and the readers that make them from what torch, py-spy and the probe write."""


class RecordError(ValueError):
    """The data is not what its reader expects."""
