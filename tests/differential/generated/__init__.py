"""Jobs that are composed at random from a seed, so that they hold what nobody thought to list.

`kinds.py` names them. `batches.py`, `tensors.py`, `models.py`, `sizes.py` and `loaders.py` each change one part of the
`Plan` in `plan.py`, and `trainers.py` trains it. `counting.py` makes the classes that notice when their code is run.
"""
