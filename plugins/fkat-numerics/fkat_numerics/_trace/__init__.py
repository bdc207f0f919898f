"""Runs only during a window, and follows each non-finite value from the operation that made it."""
