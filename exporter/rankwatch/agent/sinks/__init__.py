"""What acts on a verdict, one file or package each. docs/extending.md shows how to add one."""
