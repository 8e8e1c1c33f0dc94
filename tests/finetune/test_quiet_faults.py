"""Warnings, downloads and network errors that could hide a fault until a run is on a GPU."""

import ast
import logging
import socket
import sys

import pytest

from labkit import labs, noise, planner
from labkit.classroom import build
from labkit.planner import meta
from tests.support import command


def test_transformers_warnings_and_a_scripts_mismatch_are_shown():
    noise.hush()
    noise.quieten_hugging_face()
    meta.shape_of(planner.config_of("tiny"), "tiny")  # as a trainer's plan does for an unknown family
    assert logging.getLogger("transformers.modeling_utils").isEnabledFor(logging.WARNING)
    warning = "Gradient accumulation steps mismatch: GradientAccumulationPlugin has 1, DeepSpeed config has 4.\n"
    assert noise.without_known_lines(warning) == warning


def test_no_script_of_the_labs_downloads_kernels():
    cells = [cell.source for source in labs.everything().values() for cell in build.solved(source).cells]
    scripts = [cell.partition("\n")[2] for cell in cells if cell.startswith("%%writefile") and ".py\n" in cell[:80]]
    scripts += [path.read_text() for path in labs.FOLDER.glob("*/designs/*.py")]
    calls = [ast.unparse(node) for text in scripts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    loads = [call for call in calls if call.startswith("AutoModelForCausalLM.from_pretrained")]
    assert len(loads) >= 10 and [call for call in loads if "use_kernels=False" not in call] == []


@pytest.mark.slow
def test_a_network_failure_is_not_a_file_that_the_model_lacks(tmp_path):
    with socket.socket() as closed:  # bound, and not listening, so every connection is refused
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        code = "import time; time.sleep = lambda _: None\nfrom labkit.finetune.models import loading\nloading.find_file('a/b', 'c.json')"
        assert "the Hub could not be reached" in command(sys.executable, "-c", code, env=hub, ok=False).stderr
