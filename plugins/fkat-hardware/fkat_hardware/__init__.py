"""CPU, memory and GPU use, within container limits."""
