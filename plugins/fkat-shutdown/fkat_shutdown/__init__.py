"""Stops all ranks after one step, with a checkpoint."""
