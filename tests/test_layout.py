"""The rules that keep the repository readable."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import fkat_core

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(ROOT.glob("plugins/*/fkat_*"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]


def imports(nodes):
    """Each imported name, dotted."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_plugin_uses_only_the_public_api_and_no_other_plugin(package):
    used = {name for path in package.rglob("*.py") for name in imports(ast.walk(ast.parse(path.read_text())))}
    ours = {name for name in used if name.startswith("fkat_") and name.partition(".")[0] != package.name}
    public = {"fkat_core", *(f"fkat_core.{name}" for name in fkat_core.__all__)}
    assert {name for name in ours - public if not name.startswith("fkat_core.schedule.")} == set()


@pytest.mark.parametrize("package", [ROOT / "fkat_core", *PACKAGES], ids=lambda path: path.name)
def test_imports_run_one_way(package):
    paths = [path for path in package.rglob("*.py") if path.name != "__init__.py"]
    modules = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in paths}
    needs = {
        module: {
            other
            for name in imports(ast.parse(path.read_text()).body)
            for other in modules
            if f"{name}.".startswith(f"{other}.")
        }
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_in_the_docs_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
