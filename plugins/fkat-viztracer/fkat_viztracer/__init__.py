"""A timeline of every Python call."""
