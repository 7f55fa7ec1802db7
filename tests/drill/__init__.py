"""Jobs that go wrong as real ones do, and what rankwatch must say of each."""
