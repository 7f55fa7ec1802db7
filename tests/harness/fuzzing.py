"""Damaging valid input. Every run tries the same cases, and ``FUZZ=50`` tries 50 times as many."""

import contextlib
import copy
import os
from collections import defaultdict
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankwatch.dumps import limits

FACTOR = int(os.environ.get("FUZZ", "1"))

NUMBERS = [-1, 0, 1, 2, 3, 7, 255, 70_000, 2_000_000, 2**31, 2**63 - 1, -(2**63), 2**64, 10**400]
FRACTIONS = [-1.5, 0.5, 1e9, 1e308, -1e308, 5e-324, float("nan"), float("inf")]
TEXTS = [
    *("", "0", "1", "-1", "²", "9" * 5000, "x" * 5000, "\0", "\ud800", 'a"b\n\x1b[2J<é>'),
    *("default_pg", "gloo", "nccl", "hook", "device", "polled", "completed", "scheduled"),
    *("nccl:coalesced", "nccl:send 0->1", "gloo:recv 1<-0", "nccl:recv 9<-999", "gloo:all_gather"),
    *("[]", "[0]", "[1, 1]", "[3, 2, 1, 0]", "[0, 70000]", "[-1]", "[0, 1", "Float" + "9" * 400),
]
SHAPES = [[], {}, [[]], [None], [0, 0], [-1, -9], [[0, 10**12, 1]], [[0, 4, 0]], [[2**62] * 64]]
ODD = [None, True, False, *NUMBERS, *FRACTIONS, *TEXTS, *SHAPES]
TOO_DEEP = b"[" * 100_000 + b"]" * 100_000


def fuzz(examples, **strategies):
    chosen = settings(
        max_examples=examples * FACTOR,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    # Hypothesis favours a strategy's first choices, and a seeded generator does not.
    # Hypothesis gets exactly as many seeds as it tries, because its choice among more would depend
    # on which modules are imported.
    strategies = strategies or {"random": st.sampled_from(range(examples * FACTOR)).map(Random)}
    return lambda test: pytest.mark.timeout(300 * FACTOR)(chosen(given(**strategies)(test)))


@contextlib.contextmanager
def capped():
    """Raises after 20 s of CPU time, or 1 GB more memory."""
    with limits.in_proportion_to(0, "this case"):
        yield


def with_odd_values(value, random):
    """A copy with a few parts replaced, removed, repeated, renamed or swapped."""
    holder = [copy.deepcopy(value)]
    by_field = defaultdict(list)
    _list_locations(holder, (), by_field)
    fields = list(by_field.values())
    for _ in range(random.choice([1, 1, 2, 4])):
        locations = random.choice(fields)
        action = random.choice([_replace, _replace_alike, _replace_alike, _remove, _repeat])
        odd = random.random()
        for parent, key in locations if random.random() < 0.3 else [random.choice(locations)]:
            if parent is not holder or action is _replace:
                with contextlib.suppress(LookupError):  # an earlier change took it away
                    action(parent, key, odd)
    return holder[0]


def with_odd_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        # Favour both ends of the data, because that is where file formats keep their headers.
        near = random.randrange(600) * random.choice([1, -1])
        at = random.choice([near, random.getrandbits(32)]) % (len(data) + 1)
        size = random.choice([1, 1, 2, 4, 8, 100])
        match random.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + size] * random.choice([1, 1000])
            case 3:
                data[at : at + size] = random.choice([b"\xff", b"\x7f", b"\0", b"9"]) * size
            case _:
                data[at : at + size] = random.randbytes(size)
    return bytes(data)


def _list_locations(value, path, by_field):
    """Group locations by field, so that a rare field is damaged as often as one in every entry."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        field = (*path, "*" if str(key).isdecimal() else key)
        by_field[field].append((value, key))
        if isinstance(child, tuple):
            child = value[key] = list(child)
        if isinstance(child, dict | list):
            _list_locations(child, field, by_field)


def _pick(choices, odd):
    return copy.deepcopy(choices[int(odd * len(choices))])


def _replace(parent, key, odd):
    parent[key] = _pick(ODD, odd)


def _replace_alike(parent, key, odd):
    """Replace a value with another of its type, which gets past the first check."""
    alike = {int: NUMBERS, float: FRACTIONS, str: TEXTS, bool: [True, False], list: SHAPES}
    parent[key] = _pick(alike.get(type(parent[key]), ODD), odd)


def _remove(parent, key, odd):
    del parent[key]


def _repeat(parent, key, odd):
    if isinstance(parent, dict):
        parent[_pick(TEXTS, odd)] = parent[key]
    else:
        parent.insert(int(odd * len(parent)), parent[key])
