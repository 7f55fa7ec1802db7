"""The loop that makes a job's verdict, and decides when it is worth acting on."""
