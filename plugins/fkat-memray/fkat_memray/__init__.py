"""Host allocations by line, with flame graphs."""
