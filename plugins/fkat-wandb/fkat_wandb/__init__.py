"""Sends metrics, tags and artifacts to Weights & Biases."""
