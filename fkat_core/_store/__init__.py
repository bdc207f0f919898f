"""The run folder: its layout, how a process writes its part, and how anyone reads the whole."""
