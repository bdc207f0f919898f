"""Memory, and the other things that a job can run out of.

`looking` measures the live job and writes the `facts` to the run folder. `judging` makes findings of those facts alone.
"""
