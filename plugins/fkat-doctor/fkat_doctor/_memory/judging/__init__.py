"""Makes the findings about memory from the recorded facts alone. Nothing here looks at a live process."""
