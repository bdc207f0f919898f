"""Checks that no function which fkat has patched can be told from the original, without knowing which those are.

`rounds` runs the job `introspection` twice on each side. The first time it takes an `inventory` of all functions. The
second time it puts the `questions` to those whose entries differed, and makes the calls in `warning_calls`.
"""
