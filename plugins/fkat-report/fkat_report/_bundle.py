"""The page and the files that it links to, as one zip to send."""

import json
import zipfile
from pathlib import Path

from fkat_report._html.page import Page

_LARGEST_FILE, _ALL_FILES = 100_000_000, 500_000_000  # a checkpoint is no part of a report
_SUMMARY = "summary.json"


def write_bundle(page: Page, path: Path) -> list[str]:
    """Returns the artifacts that were left out for their size."""
    sizes = {file.path: file.size for kind in page.kinds for file in kind.files if file.size is not None}
    root, room, links = page.run.path.name, _ALL_FILES, {}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        for name in sorted(sizes, key=sizes.__getitem__):
            if sizes[name] <= min(_LARGEST_FILE, room):
                room -= sizes[name]
                links[name] = name.encode(errors="replace").decode()  # a zip's names are UTF-8
                bundle.write(page.run.path / name, f"{root}/{links[name]}")
        bundle.writestr(f"{root}/{_SUMMARY}", json.dumps(page.summary, indent=1))
        bundle.writestr(f"{root}/report.html", page.render(links, _SUMMARY).encode(errors="replace"))
    return sorted(sizes.keys() - links.keys())
