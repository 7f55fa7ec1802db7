"""The /metrics text, who scrapes it, and listing the agent for Prometheus's file discovery."""
