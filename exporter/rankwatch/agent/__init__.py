"""The agent: one per host and user. It samples workers and serves what it knows."""
