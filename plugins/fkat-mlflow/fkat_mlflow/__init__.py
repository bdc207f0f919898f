"""Sends metrics, tags and artifacts to MLflow."""
