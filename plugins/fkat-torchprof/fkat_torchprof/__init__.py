"""torch.profiler windows: traces, operator tables, stacks."""
