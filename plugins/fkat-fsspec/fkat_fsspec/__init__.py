"""Mirrors the run folder to any fsspec URL."""
