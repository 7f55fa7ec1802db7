"""Incidents: evidence that outlives the job."""
