"""What the tests and benchmarks start, and how they talk to it."""
