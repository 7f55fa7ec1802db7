"""How fast a job goes, and which rank slows it down."""
