"""Finds the steps of a plain PyTorch loop."""
