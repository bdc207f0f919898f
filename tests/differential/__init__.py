"""Runs ordinary but unusual jobs without fkat and with it, and compares all that their owners could notice.

`jobs/` holds the jobs, `train.py` runs one of them, `sides.py` runs it both ways, and `compare.py` judges.
`generated/` composes more jobs from seeds, and `introspection/` examines the functions that fkat has patched.

    make bench ONLY=differential                                      # everything
    .venv/bin/python tests/benchmarks/bench_differential.py --help    # single jobs, and single plugins
"""
