"""What the programs of the corpus share: their made-up data, and the way they state their truth."""
