"""One file for each kind of finding. Each is a function of the recorded facts alone."""
