import ast
import graphlib
import re

from conftest import ROOT

PACKAGE = ROOT / "dmsr_ros"
# A module may import its own layer and those below it.
LAYERS = [
    "__main__ cli node evaluation training simulation",
    "bags transport",
    "pipeline inference",
    "geometry settings files models weights",
    "utils",
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def list_imports(tree):
    """Yield every imported module, also those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


IMPORTS = {name: set(list_imports(tree)) for name, tree in MODULES.items() if name != "dmsr_ros"}


def get_subpackage(module):
    return module.split(".")[1]


def find_importers(library):
    return {
        module
        for module, imports in IMPORTS.items()
        if any(name.split(".")[0] == library for name in imports)
    }


def test_imports_follow_the_five_layers():
    assert {get_subpackage(module) for module in IMPORTS} <= LAYER_INDEX.keys()
    upward_imports = {
        (module, name)
        for module, imports in IMPORTS.items()
        for name in imports & IMPORTS.keys()
        if LAYER_INDEX[get_subpackage(name)] < LAYER_INDEX[get_subpackage(module)]
    }
    assert not upward_imports


def test_modules_and_subpackages_have_no_import_cycle():
    subpackages = {name: set() for name in LAYER_INDEX}
    for module, imports in IMPORTS.items():
        imported = {get_subpackage(name) for name in imports & IMPORTS.keys()}
        subpackages[get_subpackage(module)] |= imported - {get_subpackage(module)}
    for graph in IMPORTS, subpackages:
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_only_the_node_imports_ros():
    assert {get_subpackage(module) for module in find_importers("rclpy")} == {"node"}


def test_torch_is_imported_only_for_training_and_the_cuda_backend():
    allowed = re.compile(r"dmsr_ros\.(training|simulation|inference\.(networks|cuda))")
    assert not [module for module in find_importers("torch") if not allowed.match(module)]
