"""Explains every crash and hang, from a watcher process."""
