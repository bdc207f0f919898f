"""Finds the rank that the others wait for."""
