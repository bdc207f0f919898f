"""`fkat compare`: what changed from run A to run B, and whether B may pass."""
