"""Functions of the record alone. Nothing here looks at a live process."""
