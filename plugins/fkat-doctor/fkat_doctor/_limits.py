"""The thresholds that the doctor's rules share. They are the same during a run and at its end."""

# Shares of the training time, or of a step.
NOTICEABLE = 0.15
CONSIDERABLE = 0.2
MUCH = 0.25

LEAST_COST = 0.2
"""The seconds that a fault must have cost in all."""
LASTING_COST = 0.5
"""The same, for a fault that a healthy job may seem to have for a moment."""
SHORTEST = 0.004
"""The seconds that a fault must cost each step.

In a tiny step any line is a large share, and an ordinary DataLoader takes this long.
"""
SHORTEST_IN_LIBRARY = 0.025
"""The same, for making a batch or starting an epoch, when that time is at none of the user's lines."""
SLIGHTEST = 0.002
"""The seconds by which a step must differ from those that it should be like."""

WARM_UP = 3
"""The first steps of a model, which are not judged."""
FEWEST_STEPS = 6
FEWEST_OCCASIONS = 3

MOST_WORKERS = 16
"""The most DataLoader workers that are watched at once, or advised."""
MOST_SUSPECTS = 4
"""The most ranks that are blamed."""

DOUBT = 3
"""The factor by which a threshold is raised when the time is spent inside torch or a trainer.

Such time is more often the machine's doing than the code's.
"""
