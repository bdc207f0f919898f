"""How much of the time the hot lines put at the wrong line, in the training process and in a DataLoader's worker."""

import sys

import planted
import timed_lines
from bench_doctor import launch

SECONDS = "15"
MOST_MISPLACED = 0.05

script = planted.Script(timed_lines.JOB, None, {}, [])
worst = 0.0
for workers in ("0", "1"):
    for kind in timed_lines.KINDS:
        job, summary = launch(script, kind, workers, SECONDS, FKAT_PLUGINS="doctor")
        share = timed_lines.misplaced_share(job.stdout, summary)
        worst = max(worst, share)
        print(f"{kind:<8}{workers} workers{share:>8.1%} at the wrong line", flush=True)
sys.exit(worst > MOST_MISPLACED)
