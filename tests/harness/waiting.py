"""Waiting for a condition. The limits are generous, since only a failing test reaches them."""

import time

TIMEOUT = 90.0


def until(check, timeout=TIMEOUT, every=0.1):
    """Repeat ``check`` until it gives a true value, and return that."""
    deadline = time.monotonic() + timeout
    while not (found := check()):
        assert time.monotonic() < deadline, f"still {found!r} after {timeout:g} s"
        time.sleep(every)
    return found


def becomes(read, expected, timeout=TIMEOUT):
    """Repeat ``read`` until it gives ``expected``. A failure shows the difference."""
    deadline = time.monotonic() + timeout
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert found == expected
