"""The job's other agents, and the calls between them."""
