"""Counting the time that a job loses, by cause."""
