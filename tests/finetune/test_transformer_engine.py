"""Our calls against the pinned release's source, which needs no GPU; and its kernels against PyTorch's, which does."""

import ast
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from labkit import kernel_support, labs
from labkit.classroom import build
from labkit.finetune.parallel import moe_model
from labkit.kernel_support import KernelChoice
from labkit.parallel import ExpertMesh, ParallelExperts
from tests.support import ROOT, command

PINNED = "transformer-engine==2.21.0"
OURS = (ROOT / "labkit/finetune/parallel/te_kernels.py").read_text()
ROOTS = {"te": "transformer_engine.pytorch", "recipe": "transformer_engine.common.recipe"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The small wheel holds all the Python source, and no kernels."""
    folder = tmp_path_factory.mktemp("te")
    if os.environ.get("LABKIT_TEST_OFFLINE"):
        pytest.skip(f"LABKIT_TEST_OFFLINE is set, and this downloads {PINNED}")
    command(sys.executable, "-m", "pip", "download", "--no-deps", PINNED, "-d", folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}


def find(source, module, name):
    """Follow imports to a module's name or to a definition."""
    path = module.replace(".", "/")
    file = f"{path}/__init__.py" if f"{path}/__init__.py" in source else f"{path}.py"
    for node in ast.parse(source[file]).body:
        if getattr(node, "name", None) == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and {name, "*"} & {alias.name for alias in node.names}:
            home = (
                ".".join([*Path(file).parts[: -node.level], *filter(None, [node.module])])
                if node.level
                else node.module
            )
            if f"{home}/{name}/__init__".replace(".", "/") + ".py" in source:
                return f"{home}.{name}", None
            if home.startswith("transformer_engine.") and (found := find(source, home, name)):
                return found
    return None


def signature(source, module, node, method="__init__"):
    if isinstance(node, ast.FunctionDef):
        return node.args, 0
    for item in node.body:
        if getattr(item, "name", None) == method:
            return item.args, 1
    if node.decorator_list:  # a recipe: a dataclass
        return ast.parse(
            f"def f({', '.join(f'{i.target.id}=0' for i in node.body if isinstance(i, ast.AnnAssign))}): pass"
        ).body[0].args, 0
    return signature(source, *find(source, module, node.bases[0].id), method)


def problems(source, text):
    for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
        root, *path = ast.unparse(call.func).split(".")
        if root not in ROOTS:
            continue
        module, node = ROOTS[root], None
        for name in path:
            module, node = find(source, module, name) or (None, None)
        if node is None or any(name.startswith("_") for name in path):
            yield f"{'.'.join(path)} is not public"
            continue
        args, own = signature(source, module, node)
        names = [arg.arg for arg in args.args[own:]]
        known = {*names, *(arg.arg for arg in args.kwonlyargs), *re.findall(r"kwargs\.pop\('(\w+)'", ast.unparse(node))}
        given = {keyword.arg for keyword in call.keywords}
        yield from (f"{path[-1]} has no keyword {name}" for name in given - known)
        required = set(names[: len(names) - len(args.defaults)])
        if required - given - set(names[: len(call.args)]) or (len(call.args) > len(names) and not args.vararg):
            yield f"{path[-1]} takes other arguments"


def test_every_call_and_keyword_exists(source):
    assert list(problems(source, OURS)) == []
    wrong = "te.Linear(1, 2, param_dtype=0); te.ops.Nothing(); recipe.MXFP8BlockScaling(format=0); te.GroupedLinear(1)"
    assert len(list(problems(source, wrong))) == 4


def test_so_does_every_one_in_the_labs_script(source):
    cells = build.solved(labs.find("09")).cells
    (script,) = [cell.source.partition("\n")[2] for cell in cells if "import transformer_engine" in cell.source]
    assert "te.GroupedLinear(" in script and list(problems(source, script)) == []


def test_what_we_assume_beyond_the_signatures(source):
    text = {
        name: source[f"transformer_engine/pytorch/{name}.py"]
        for name in ("module/grouped_linear", "ops/basic/grouped_linear", "ops/fused/grouped_mlp", "ops/basic/swiglu")
    }
    assert (
        'f"weight{i}"' in text["module/grouped_linear"] and 'f"weight{group_idx}"' in text["ops/basic/grouped_linear"]
    )
    assert all("num_extra_inputs: int = 1" in text[f"ops/basic/{name}"] for name in ("grouped_linear", "swiglu"))
    assert (
        "glu_interleave_size != 32" in text["ops/fused/grouped_mlp"]
        and "split_alignment % 256" in text["ops/fused/grouped_mlp"]
    )
    forward, _ = signature(source, *find(source, ROOTS["te"], "GroupedLinear"), "forward")
    assert [ast.unparse(arg) for arg in forward.args[1:3]] == ["inp: torch.Tensor", "m_splits: torch.Tensor"]


def test_the_guide_installs_the_release_that_is_checked_here():
    """Without build isolation, pip can build only what needs no tools beyond those that the guide has installed."""
    (line,) = [line for line in (ROOT / "docs/gpus.md").read_text().splitlines() if "--no-build-isolation" in line]
    assert line.partition("--no-build-isolation")[2].strip(' "').replace("[pytorch]", "") == PINNED


def test_only_one_module_imports_it():
    users = [
        path.name
        for path in (ROOT / "labkit").rglob("*.py")
        if re.search(r"(import|from) transformer_engine", path.read_text())
    ]
    assert users == ["te_kernels.py"]


@pytest.mark.parametrize(
    ("experts", "precision"),
    [("loop", "mxfp8"), *(choice for choice in kernel_support.LADDER if choice[0].startswith("te-"))],
)
def test_a_kernel_matches_plain_pytorch(experts, precision):
    if reason := kernel_support.why_not(experts, precision, *kernel_support.this_machine()):
        pytest.skip(reason)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    x, weights = torch.randn(200, 256, device=device), torch.rand(200, 2, device=device)
    chosen = torch.rand(200, 3, device=device).topk(2).indices  # expert 3 gets no tokens
    values = [(torch.randn(512, 256, device=device) / 16, torch.randn(256, 256, device=device) / 16) for _ in range(4)]

    def run(choice, dtype):
        layer = ParallelExperts(moe_model.make_kernel(choice, 4, 256, 256, dtype, device), 4, ExpertMesh())
        for expert, pair in enumerate(values):
            layer.kernel.put(expert, *pair)
        assert layer.kernel.get(1)[0].equal(values[1][0].to(dtype))
        rows = x.to(dtype, copy=True).requires_grad_()
        with moe_model.autocast(choice):
            y = layer(rows, chosen, weights)
        y.float().square().sum().backward()
        return [y, rows.grad, *layer.kernel.get(0, gradients=True)]

    half = torch.bfloat16 if device.type == "cuda" else torch.float32
    for got, want in zip(
        run(KernelChoice(experts, precision), half), run(KernelChoice("loop", "fp32"), torch.float32), strict=True
    ):
        error = (got.float() - want).norm() / want.norm()
        assert (
            0 < error < (0.02 if precision == "bf16" else 0.15)
        )  # three mantissa bits round by up to 6%, in each product
