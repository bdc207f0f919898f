"""The page, the files that it links to and the run's record, as one zip to send."""

import json
import zipfile
from pathlib import Path

from fkat_core import RunFolder
from fkat_report._html.page import Page

_LARGEST_FILE = 100_000_000  # a checkpoint is no part of a report
_ALL_FILES = 500_000_000
_SUMMARY = "summary.json"


def write_bundle(page: Page, path: Path) -> list[str]:
    """Write the zip to `path`, and return the names of what was too large to include."""
    files = [file for kind in page.kinds for file in kind.files]
    sizes = {file.path: file.size for file in files if file.size is not None}
    # A zip's names are UTF-8.
    links = {name: name.encode(errors="replace").decode() for name in _that_fit(sizes)}
    record = _record_of(page.run)
    has_record = sum(file.stat().st_size for file in record) <= _LARGEST_FILE
    root = page.run.path.name
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        for name, link in links.items():
            bundle.write(page.run.path / name, f"{root}/{link}")
        if has_record:
            for file in record:
                bundle.write(file, f"{root}/{file.relative_to(page.run.path).as_posix()}")
        bundle.writestr(f"{root}/{_SUMMARY}", json.dumps(page.summary, indent=1))
        html = page.render(links, _SUMMARY, is_bundle=True)
        bundle.writestr(f"{root}/report.html", html.encode(errors="replace"))
    left_out = sorted(sizes.keys() - links.keys())
    return left_out if has_record else [*left_out, "the record"]


def _that_fit(sizes: dict[str, int]) -> list[str]:
    """The files that there is room for, the smallest first."""
    room = _ALL_FILES
    names = []
    for name in sorted(sizes, key=sizes.__getitem__):
        if sizes[name] <= min(_LARGEST_FILE, room):
            room -= sizes[name]
            names.append(name)
    return names


def _record_of(run: RunFolder) -> list[Path]:
    """The files from which the run can be judged again. A link may lead anywhere, so none is followed."""
    files = [run.path / "run.json"]
    for process in run.processes:
        files += sorted(process.folder.glob("[!.]*"))
    top = run.path.resolve()
    present = [file for file in files if file.is_file()]
    return [file for file in present if file.resolve() == top / file.relative_to(run.path)]
