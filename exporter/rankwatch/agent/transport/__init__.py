"""How the agent reaches its workers and the job's other agents."""
