"""Sends progress, step times, findings and crashes to Prometheus."""
