"""Runs in every step, and reads the loss, the gradients, the weights and the batch."""
