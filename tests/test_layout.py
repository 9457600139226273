"""Imports point one way at every depth, as docs/architecture.md lays the parts out."""

import ast
import graphlib
import itertools
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up. A module that is not named here may lie wherever it makes no cycle.
ORDERS = {
    "unweight": "errors system _native sizes cores toml_files codec lowrank files checkpoint "
    "bundle delta archive cuda plans torch sync integrations tuning serve cli",
    "unweight.torch": "internals packed backends weight guard layers fusion engine loading explain",
    "unweight.integrations": "connect own_loaders transformers diffusers models auto_loading vllm",
    "unweight.integrations.transformers": "families decoder loading text",
}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("unweight/**/*.py")
}


def imports_of(path):
    """The modules that a file imports, of any package, at its top or in a function."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                is_module = whole in PATHS or f"{whole}.__init__" in PATHS
                yield whole if is_module or whole == "unweight._native" else node.module


IMPORTS = {name: set(imports_of(path)) for name, path in PATHS.items()}


def siblings():
    """For each package, the children that each of its children imports."""
    graphs = defaultdict(lambda: defaultdict(set))
    for name, found in IMPORTS.items():
        for module in found:
            if f"{module}.__init__" in PATHS:
                module += ".__init__"
            ours, theirs = name.split("."), module.split(".")
            depth = next((i for i, part in enumerate(ours) if theirs[i : i + 1] != [part]), 0)
            if depth:
                graphs[".".join(ours[:depth])][ours[depth]].add(theirs[depth])
    return graphs


def test_imports_point_one_way_at_every_depth():
    graphs = siblings()
    assert graphs.keys() > ORDERS.keys()
    for package, graph in graphs.items():
        sorter = graphlib.TopologicalSorter(graph)
        order = ORDERS.get(package, "").split()
        for lower, higher in itertools.pairwise(order):
            sorter.add(higher, lower)
        sorter.prepare()  # It raises with the cycle, which an import of a later part also makes.


def test_every_folder_of_a_ranked_package_has_its_rank():
    for package, order in ORDERS.items():
        folders = ROOT.glob(f"{package.replace('.', '/')}/*/__init__.py")
        assert {path.parent.name for path in folders} <= set(order.split())


def test_the_core_imports_no_framework():
    graph = siblings()["unweight"]
    order = ORDERS["unweight"].split()
    core = set(order[: order.index("torch")])
    while more := set().union(*(graph[part] for part in core)) - core:
        core |= more
    for name, found in IMPORTS.items():
        part, packages = name.split(".")[1], {module.partition(".")[0] for module in found}
        assert part not in core or "torch" not in packages, name
        frameworks = packages & {"transformers", "peft", "diffusers", "vllm"}
        assert part == "integrations" or not frameworks, name


def test_one_module_has_the_private_names_of_torch():
    private = re.compile(r"(?<![.\w])torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    users = {name for name, path in PATHS.items() if private.search(path.read_text("utf-8"))}
    assert users == {"unweight.torch.internals"}
