"""The capstone's script is marked part by part, whatever its design."""

import ast
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import labs
from labkit.checks.answers import Script

LAB = labs.of_file(__file__)
DESIGNS = LAB.folder / "designs"
TEXT = LAB.source.read_text()
exercises = LAB.module("checks.exercises")
script_checks = LAB.module("checks.script")
task = LAB.module("checks.task")


def failures(design, *edits):
    """The hint of each case that fails, by the case's name."""
    text = (DESIGNS / f"{design}.py").read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    verdict = labkit.check("capstone_script", Script("train.py", text), seed=5)
    return {case.name: case.hint for case in verdict.cases if not case.passed}


@pytest.mark.slow
@pytest.mark.parametrize("design", ["tensor_and_data", "pipeline_and_data"])
def test_designs_other_than_the_labs_own_get_full_marks(design):
    assert failures(design) == {}


FAULTS = {
    "a mean of means, and the model kept twice": (
        [
            ('reduction="sum") / tokens', 'reduction="sum") / (labels != -100).sum() / len(batches) / 2'),
            ("curve = []\n", "curve, spare = [], [w.clone() for w in list(model.parameters()) * 3]\n"),
        ],
        {"gradients": "must weigh the same", "memory": "temporaries count too", "the curve,": "In step 1"},
    ),
    "each stage clips alone, and a checkpoint is marked too early": (
        [
            ("    dist.all_reduce(squares)\n", "    squares *= 2\n"),
            ("        if replica == 0:\n", '        open(f"{folder}/whole", "w").close()\n        if replica == 0:\n'),
        ],
        {"clipping": "over the whole model", "the curve,": "grad_norm", "killed": "half-written"},
    ),
    "each stage replaces its only checkpoint, in one move": (
        [
            ('f"{args.out}/step-{step}/whole"', 'f"{args.out}/step-0/stage-0.pt"'),
            ("{max(saved)}", "0"),
            ('folder = f"{args.out}/step-{step}"', 'folder = f"{args.out}/step-0"'),
            ('"curve": curve}, path)', '"curve": curve}, path + "~")\n            os.replace(path + "~", path)'),
        ],
        {"killed": "only some ranks had finished"},
    ),
    "no accumulation, no moments and half an export": (
        [
            (".split(args.micro_batch)", ".split(4)"),
            ('    optimizer.load_state_dict(state.pop("optimizer"))\n', ""),
            ("stages[0] | stages[2]", "stages[0]"),
        ],
        {"gradients": "took 4 rows", "killed": "AdamW's state", "export": "no whole model.layers.2"},
    ),
    "a crash in the export costs only that": (
        [
            ("stages = [None]", 'json.dump(curve, open(f"{args.out}/{rank}.json", "w"))\nstages = [None]'),
            (
                "    model.save_pretrained(",
                '    os.rename(f"{args.out}/0.json", f"{args.out}/curve.json")\n    model.save(',
            ),
            ('len(val["labels"])', 'len(val["labels"]) - 1'),
        ],
        {"the curve,": "val_loss", "export": "AttributeError"},
    ),
    "one large all-reduce over both nodes": (
        [
            (
                "dist.all_reduce(weight.grad, group=replicas)",
                "dist.all_reduce(weight.grad, group=replicas)\n    dist.all_reduce(torch.zeros(450_000))",
            )
        ],
        {"traffic": "2.70 MB by all_reduce"},
    ),
    "replicas that never talk earn no budget": (
        [("dist.all_reduce(weight.grad, group=replicas)", "pass")],
        {"gradients": "nothing of the rows [1, 3, 5"}
        | dict.fromkeys(["clipping", "two axes", "memory", "traffic", "killed", "export"], "point roughly")
        | {"the curve,": "grad_norm"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("edits", "hints"), FAULTS.values(), ids=FAULTS)
def test_a_fault_costs_its_own_part_and_no_other(edits, hints):
    failed = failures("pipeline_and_data", *edits)
    assert len(failed) == len(hints), failed
    for part, hint in hints.items():
        assert any(part in name and hint in said for name, said in failed.items()), failed


@pytest.mark.slow
def test_one_axis_is_not_two():
    one_axis = [
        ('(2, 2), mesh_dim_names=("dp", "tp")', '(4, 1), mesh_dim_names=("dp", "tp")'),
        ("replica::2", "replica::4"),
        ('    parallelize_module(layer, mesh["tp"], plan)', "    pass"),
        ("    if step % args.every == 0:", "    if False:"),
    ]
    failed = failures("tensor_and_data", *one_axis)
    assert "only within [[0, 1, 2, 3]]" in failed["two axes"]
    assert "updates 100%" in failed["the memory budget"] and "5.51 MB" in failed["the traffic budget"]
    assert not any(name.startswith(("gradients", "clipping", "an export")) for name in failed)


@pytest.mark.slow
def test_a_collective_that_does_nothing_is_not_an_axis():
    dummy = [
        ('(2, 2), mesh_dim_names=("dp", "tp")', '(4, 1), mesh_dim_names=("dp", "tp")'),
        ("replica::2", "replica::4"),
        ('    parallelize_module(layer, mesh["tp"], plan)', "    pass"),
        ("    if step % args.every == 0:", "    if False:"),
        ("curve = []", "curve, pair = [], dist.new_subgroups(2)[0]"),
        ("    optimizer.zero_grad()", "    optimizer.zero_grad()\n    dist.all_reduce(torch.zeros(1000), group=pair)"),
    ]
    assert "split only the rows" in failures("tensor_and_data", *dummy)["two axes"]


@given(st.lists(st.sampled_from([0.0, 1.0, -1.0, 0.02, 1e6]), min_size=1, max_size=300))
def test_weights_are_made_distinct_and_stay_near(values):
    values = torch.tensor(values)
    distinct = task._distinct_values(values)
    assert len(distinct.unique()) == len(values) and distinct.ne(0).all()
    assert torch.allclose(distinct, values, rtol=1e-4, atol=0.05)


@pytest.mark.parametrize(
    ("name", "variable"), [("support_bot", "support"), ("legal_model", "legal"), ("code_reader", "code")]
)
def test_a_brief_states_what_its_check_demands(name, variable):
    brief = exercises.BRIEFS[name]
    text = TEXT.partition(f'"grade_id": "{name}"')[0].rpartition("### Exercise")[2]
    assert ast.literal_eval(re.search(rf"^{variable} = (.*)", text, re.M)[1]) == brief.job
    assert f"| {brief.hours} hours, and a budget of {brief.budget:,} |" in text
    assert all(f'`"{card}"` at {price}' in text for card, price in brief.prices.items())
    assert f"steps of {brief.sequences} sequences" in text and "{}, {} or {} cards".format(*brief.sizes) in text
    assert re.findall(r'`"(full|q?lora)"`', text) == list(brief.methods)


def test_the_build_states_its_budgets():
    assert all(f"**{size / 1e6:g} MB**" in TEXT for size in (script_checks.MEMORY_BUDGET, script_checks.TRAFFIC_BUDGET))
