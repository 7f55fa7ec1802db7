"""Dashboards, alert rules and reference pages, all built from the metric catalogue."""
