"""Reading torch's Flight Recorders, with one class for each kind, to learn what is in flight."""
