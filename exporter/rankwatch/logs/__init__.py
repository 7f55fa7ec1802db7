"""A verdict from a failed job's logs, whether or not rankwatch ran with that job."""
