"""Writes metrics and traces for TensorBoard."""
