"""What the agent polls, one file each. docs/extending.md shows how to add one."""
