"""The agent: one per host and user. It samples workers and serves what it knows.

Start at ``host.py``, which puts its parts together. docs/architecture.md follows a hang to a page.
"""
