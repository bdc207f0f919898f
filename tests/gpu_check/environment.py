"""Makes the source tree look installed, in a temporary virtual environment that borrows from the Python at hand.

PYTHONPATH would not do, as the tests' harness sets its own for each job.
"""

import importlib.metadata
import platform
import site
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOO_LARGE_TO_CARRY = ("torch>=2.11", "numpy")
_OF_INTEREST = ("pytorch-lightning", "transformers", "accelerate", "triton", "memray")


def carried():
    """Where `make gpu-check-deps` puts wheels. Some are compiled, so each version of Python has a folder."""
    return ROOT / ".gpu-check" / sysconfig.get_python_version()


def unpack_carried(folder):
    """After all that is installed, which they only complete."""
    for path in carried().glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder)
    for program in Path(folder).glob("*.data/scripts/*"):  # a zip file keeps no permissions
        program.chmod(0o755)
    sys.path.append(str(folder))


def needed():
    """The requirements under the second heading."""
    paragraph = Path(__file__).with_name("requirements.txt").read_text().split("\n\n")[1]
    return paragraph.splitlines()[1:]


def version_of(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def unmet(requirements):
    def is_met(requirement):
        name, _, least = requirement.partition(">=")
        if not (found := version_of(name)):
            return False
        try:
            from packaging.version import Version
        except ImportError:  # it is among those that are reported
            return True
        return Version(found).release >= Version(least or "0").release  # a nightly counts as its release

    return [requirement for requirement in requirements if not is_met(requirement)]


def problem():
    """Why this Python will not do, if it will not."""
    if sys.version_info < (3, 11):  # noqa: UP036  (nothing has enforced requires-python)
        return f"{sys.executable} is older than Python 3.11. Name another with PYTHON=."
    lines = []
    if missing := unmet(TOO_LARGE_TO_CARRY):
        lines.append(f"{sys.executable} lacks {', '.join(missing)}. Name another Python with PYTHON=.")
    if missing := unmet(needed()):
        lines.append(
            f"{sys.executable} lacks {', '.join(missing)}. Install them, or run "
            f"`make gpu-check-deps FOR={carried().name}` where there is a network, and bring .gpu-check/ along."
        )
    return "\n".join(lines)


def usable_projects():
    """The `[project]` tables by folder, and for each plugin that is left out, what it lacks."""
    import tomllib

    folders = [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/fkat-*/pyproject.toml"))]
    projects = {folder: tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in folders}
    by_name = {project["name"]: project for project in projects.values()}

    def lacks(project):
        for requirement in project["dependencies"]:
            ours = by_name.get(requirement.partition(">=")[0])
            yield from lacks(ours) if ours else unmet([requirement])

    left_out = {name: missing for name, project in by_name.items() if (missing := sorted(set(lacks(project))))}
    return {folder: project for folder, project in projects.items() if project["name"] not in left_out}, left_out


def versions(projects):
    names = [requirement.partition(">=")[0] for requirement in (*TOO_LARGE_TO_CARRY, *needed(), *_OF_INTEREST)]
    ours = {project["name"]: project["version"] for project in projects.values()}
    found = {name: version_of(name) for name in names}
    return {"python": platform.python_version(), "platform": platform.platform(), **found, **ours}


def create(folder, projects):
    """Returns its Python."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # The source tree comes first, so that it wins over any fkat that is installed, and what is carried comes last.
    lines, sites = list(map(str, projects)), [*site.getsitepackages(), site.getusersitepackages()]
    for path in sys.path[1:]:  # but for the working directory
        lines.append(f"import site; site.addsitedir({path!r})" if path in sites else str(Path(path).resolve()))
    (packages / "gpu_check.pth").write_text("\n".join(lines) + "\n")
    for project in projects.values():
        _write_metadata(packages, project)
        for name, target in project.get("scripts", {}).items():
            module, _, function = target.partition(":")
            script = python.with_name(name)
            script.write_text(f"#!{python}\nimport {module}\nraise SystemExit({module}.{function}())\n")
            script.chmod(0o755)
    return python


def _write_metadata(packages, project):
    extras = project.get("optional-dependencies", {})
    optional = [f'{requirement} ; extra == "{extra}"' for extra in extras for requirement in extras[extra]]
    metadata = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in (*project["dependencies"], *optional)]
    entry_points = []
    for group, entries in project.get("entry-points", {}).items():
        entry_points += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder := packages / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info").mkdir()
    (folder / "METADATA").write_text("\n".join(metadata) + "\n")
    (folder / "entry_points.txt").write_text("\n".join(entry_points) + "\n")
