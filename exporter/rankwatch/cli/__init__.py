"""The ``rankwatch`` command."""
