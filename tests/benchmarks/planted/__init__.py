"""Scripts with one planted problem each, or with none, and what the doctor has to say of them.

A script's docstring gives the kind of finding, and any of `ranks` (to run on), `rank`, `step` (give or take
`within`), `phase` and a word that the message `says`. The lines at fault end in `# planted`.
"""

import ast
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent


class Script(NamedTuple):
    path: Path
    kind: str | None
    details: dict[str, str]
    lines: list[str]

    @property
    def ranks(self):
        return int(self.details.get("ranks", 1))

    def finding(self, findings):
        """The one of the right kind, on the right rank."""
        rank = int(self.details.get("rank", 0))
        return next((found for found in findings if (found["kind"], found["rank"]) == (self.kind, rank)), None)

    def has_right_line(self, findings):
        found = self.finding(findings)
        return bool(found) and Path(found["location"] or "").name in self.lines

    def faults(self, findings):
        """All that is wrong with the findings."""
        found, details = self.finding(findings), self.details
        faults = [f"also {other['kind']}: {other['message']}" for other in findings if other is not found]
        if not found:
            return [f"no {self.kind}"] * bool(self.kind) + faults
        if not self.has_right_line(findings):
            faults.append(f"at {found['location']}")
        if "step" in details and abs(found["step"] - int(details["step"])) > int(details.get("within", 0)):
            faults.append(f"at step {found['step']}")
        if found["phase"] != details.get("phase", found["phase"]):
            faults.append(f"in phase {found['phase']}")
        if details.get("says", "") not in found["message"]:
            faults.append(f"says {found['message']}")
        return faults


def script(name):
    path = HERE / f"{name}.py"
    source = path.read_text()
    _, kind, *details = ast.get_docstring(ast.parse(source)).split()
    lines = [f"{path.name}:{n}" for n, line in enumerate(source.splitlines(), 1) if line.endswith("# planted")]
    return Script(path, None if kind == "nothing" else kind, dict(one.split("=") for one in details), lines)


def scripts():
    return [script(path.stem) for path in sorted(HERE.glob("*.py")) if path.stem not in ("__init__", "toy")]
