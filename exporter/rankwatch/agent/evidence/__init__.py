"""What is read from a worker on demand: snapshots, traces, stacks and profiles."""
