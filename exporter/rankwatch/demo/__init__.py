"""``rankwatch demo``: a real job that goes wrong, followed through to the page."""
