"""What several labs' checks share."""

import contextlib

import pytest

from labkit import configs
from labkit.checks.compare import Wrong
from labkit.labs.common.checks import adapter_runs
from labkit.labs.common.checks.fine_tunes import _ADAMW, FineTune


def test_the_checks_variables_for_fsdp2_are_the_launchers(tmp_path):
    from accelerate.commands import launch

    config = configs.write(tmp_path, processes=2, device="cpu")["fsdp2"]
    words = ["--config_file", str(config), "--fsdp_state_dict_type", "FULL_STATE_DICT", "train.py"]
    arguments, _, _ = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))
    variables = launch.prepare_multi_gpu_env(arguments)
    assert {name: variables[name] for name in adapter_runs.FSDP2} == adapter_runs.FSDP2


@pytest.mark.parametrize(
    ("in_bf16", "step", "factor", "passes"), [(True, 3, 1.08, True), (True, 0, 1.03, False), (False, 3, 1.03, False)]
)
def test_a_gradients_size_is_judged_only_where_rounding_cannot_explain_it(in_bf16, step, factor, passes, tmp_path):
    task = FineTune(tmp_path, 8)
    batches = [[[number, number + 4]] for number in range(4)]
    weights, norms = task.replay(batches, 1000)
    norms[step] *= factor
    seen = {"training": True, "learning_rate": task.learning_rate, "optimizer": _ADAMW, "earlier_updates": 0}
    seen["trained_values"] = task.model.num_parameters()
    steps = [
        seen | {"rows": task.input_ids[batch[0]].tolist(), "gradient_squares": norm**2}
        for batch, norm in zip(batches, norms, strict=True)
    ]
    with contextlib.nullcontext() if passes else pytest.raises(Wrong, match=f"In step {step}.*1.03x"):
        task.require_one_process([steps], weights, in_bf16=in_bf16)
