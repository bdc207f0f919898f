"""Finds a finite loss that jumps or keeps growing. `follower` records the `facts`, and `verdict` judges them."""
