"""How fast a job goes, and who slows it down."""
