"""The rules in docs/architecture.md, held against the source."""

import ast
import graphlib
import re
import sys

import labkit
from labkit import labs
from tests.support import ROOT, command

PAGE = (ROOT / "docs/architecture.md").read_text()
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "labkit").rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def first_cells(heading):
    """The names in the first column of the table under this heading, a list for each row."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [re.findall(r"`([^`]+)`", line.split("|")[1]) for line in section.splitlines() if line.startswith("| `")]
    assert rows
    return rows


def imports(tree):
    """The labkit modules that it imports, wherever the statement stands."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                child = f"{node.module}.{alias.name}"
                found.add(child if child in FILES else node.module)
    return {name for name in found if name.startswith("labkit.")}


# The package's own __init__ names everything, and imports nothing until it is asked to.
IMPORTS = {module: imports(tree) for module, tree in TREES.items() if module != "labkit"}


def imports_between_parts():
    return {(module.split(".")[1], other.split(".")[1]) for module, others in IMPORTS.items() for other in others}


def test_imports_point_down_the_table():
    row_of = {}
    for row, names in enumerate(first_cells("Parts")):
        row_of |= {name.removesuffix("/").removesuffix(".py"): row for name in names}
    assert row_of.keys() == {module.split(".")[1] for module in IMPORTS}
    assert [(part, other) for part, other in imports_between_parts() if row_of[other] < row_of[part]] == []


def test_the_two_applications_know_nothing_of_each_other():
    assert not imports_between_parts() & {("finetune", "classroom"), ("classroom", "finetune")}


def test_no_code_outside_a_labs_folder_names_that_lab():
    names = "|".join(lab.name for lab in labs.everything().values())
    pattern = re.compile(rf"""{names}|\b[Ll]abs? ?\d\d\b|labs\.find\(["']""")
    found = []
    for path in [*FILES.values(), *ROOT.glob("website/*.py"), *labs.common_check_files()]:
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""  # A docstring may give an example.
        found += [f"{path.name}: {name}" for name in pattern.findall(ast.unparse(tree))]
    assert found == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)  # raises on a cycle


def test_no_module_goes_round_the_table_by_the_short_names():
    for module in IMPORTS:
        short = set(re.findall(r"^\s*from labkit import ([^#\n]*)", FILES[module].read_text(), re.M))
        assert not set(re.findall(r"\w+", " ".join(short))) & set(labkit.__all__), module


def test_the_parts_that_plan_and_parse_import_no_torch():
    light = ["layout", "kernel_support", "planner", "configs.doctor", "configs.layouts", "sft", "expert_sft"]
    light += ["cli.course", "cli.planning", "cli.selftests"]
    code = f"import sys, {', '.join(f'labkit.{name}' for name in light)}; print('torch' in sys.modules)"
    assert command(sys.executable, "-c", code).stdout == "False\n"


def test_only_the_command_line_sees_a_namespace():
    users = {module for module, path in FILES.items() if "Namespace" in path.read_text()}
    assert users and all(module.startswith("labkit.cli.") for module in users)


def is_condition(node):
    negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    cast = isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"
    both = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
    return isinstance(node, ast.Compare) or negation or cast or both


def test_no_condition_is_used_as_a_number():
    found = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Add | ast.Sub)
        if is_condition(node.left) or is_condition(node.right)
    ]
    assert found == []


def test_no_format_version_is_a_literal():
    assert [module for module, path in FILES.items() if re.search(r'"format_version": \d', path.read_text())] == []


def test_every_private_interface_is_listed():
    marked = {
        f"{FILES[module].relative_to(ROOT / 'labkit')}:{node.name}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and "Private API:" in (ast.get_docstring(node) or "")
    }
    listed = {f"{file}:{name}" for file, *names in first_cells("Private interfaces") for name in names}
    assert marked == listed


def unmarked_private_uses(node):
    if isinstance(node, ast.FunctionDef) and "Private API:" in (ast.get_docstring(node) or ""):
        return []
    found = []
    if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr) and ast.unparse(node.value) != "self":
        found.append(ast.unparse(node))
    if isinstance(node, ast.ImportFrom) and "._" in node.module:
        found.append(node.module)
    return found + [name for child in ast.iter_child_nodes(node) for name in unmarked_private_uses(child)]


def test_no_name_with_an_underscore_is_used_outside_those_functions():
    found = {name for tree in TREES.values() for name in unmarked_private_uses(tree)}
    documented = {"os._exit", "super()._repr_mimebundle_", "verdict._repr_mimebundle_", "figure._repr_png_"}
    assert found - documented == {"torch.utils._python_dispatch"}  # the base class of `Tracker`, which is listed


def test_every_short_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in labkit.__all__ if f"`labkit.{name}" not in reference or not getattr(labkit, name)] == []
