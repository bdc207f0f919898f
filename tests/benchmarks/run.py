"""Runs the benchmarks, each in a process and a scratch folder of its own: `make bench [ONLY="step_cost ..."]`.

Each prints its figures, as ratios within one run wherever there is something to compare with.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main(names):
    known = {path.stem.removeprefix("bench_"): path for path in sorted(HERE.glob("bench_*.py"))}
    if unknown := set(names) - set(known):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from {', '.join(known)}.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FKAT_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"PYTHONPATH": str(HERE.parent), "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    failed = []
    for name in names or known:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            if subprocess.run([sys.executable, known[name]], cwd=scratch, env=environment).returncode:
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
