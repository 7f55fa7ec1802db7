"""The job as a whole: its other agents, questions to all its ranks, and its verdict."""
