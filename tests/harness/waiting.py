"""Waiting for a condition. The limits are generous, since only a failing test reaches them."""

import time

PATIENCE = 90.0


def until(check, patience=PATIENCE):
    """Repeat ``check`` until it gives a true value, and return that."""
    deadline = time.monotonic() + patience
    while not (found := check()):
        assert time.monotonic() < deadline, f"still {found!r} after {patience:g} s"
        time.sleep(0.1)
    return found


def becomes(read, expected, patience=PATIENCE):
    """Repeat ``read`` until it gives ``expected``. A failure shows the difference."""
    deadline = time.monotonic() + patience
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert found == expected
