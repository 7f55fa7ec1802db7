"""Comparing today's interface with the released one, which tests/data/released/ describes.

A section there maps each part of the interface to a list of facts about it. Today's code must still
show every one of them, and may show more. Facts that start with "requires" are demands on the user,
so the rule for them is the opposite: one may go, but a released part may not gain one.
"""

import json
import re

import yaml

from tests.harness.site import ROOT

FOLDER = ROOT / "tests/data/released"
INTERFACE = yaml.safe_load((FOLDER / "interface.yaml").read_text())

# These objects are keyed by a rank, a group's name, a file's name or a counter's name.
_KEYED_BY_DATA = {"files", "pg_config", "pg_status", "tracks"}
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", bytes: "bytes"}
_TYPES |= {list: "array", tuple: "array", dict: "object"}


def broken(section, today):
    """A sentence for each way in which ``today`` breaks the parts of the section."""
    problems = []
    for part, released in INTERFACE[section].items():
        if part not in today:
            problems.append(f"{section}: {part} is gone")
        else:
            problems += broken_in(section, part, released, today[part])
    return problems


def broken_in(section, part, released, today):
    requirements = {fact for fact in {*released, *today} if fact.startswith("requires ")}
    lost = [f"has lost '{fact}'" for fact in sorted(set(released) - set(today) - requirements)]
    new = [f"now {fact}" for fact in sorted(requirements - set(released))]
    return [f"{section}: {part} {problem}" for problem in lost + new]


def assert_compatible(section, today):
    problems = broken(section, today)
    assert not problems, "\n".join(["the released interface has changed:", *problems])


def fields(value, path=""):
    """The fields of a JSON value, such as ``culprits[].rank``, with and without their types."""
    found = {path} if path else set()
    if value is not None:
        found.add(f"{path or 'the whole'} is {_TYPES[type(value)]}")
    if isinstance(value, list):
        for item in value:
            found |= fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            is_data = re.search(r"^\d+$|\.", str(key)) or path.split(".")[-1] in _KEYED_BY_DATA
            found |= fields(item, f"{path}.{'*' if is_data else key}".lstrip("."))
    return found


def events_of(journal):
    """The fields of each kind of event in a journal's text."""
    found = {}
    for event in map(json.loads, journal.splitlines()):
        found.setdefault(event.pop("event"), set()).update(fields(event))
    return found
