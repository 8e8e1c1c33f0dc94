"""The scripts of labs 13 to 15, on a model that their labs do not show: no per-head norms, and a tied head."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from labkit import planner
from labkit.finetune.models import tiny
from tests.planner.test_planner_axes import script
from tests.support import command, warm_server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("lab", "ranks", "options"), [("13", 2, []), ("14", 3, ["--depths", 1, 2, 0]), ("15", 3, [])])
def test_it_trains_and_saves_as_one_process(lab, ranks, options, tmp_path):
    tiny.save_task(tmp_path)
    torch.manual_seed(0)
    config = planner.config_of("tiny") | {"model_type": "llama", "tie_word_embeddings": True, "num_hidden_layers": 3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.save_pretrained(tmp_path / "tied")
    (tmp_path / "train.py").write_text(script(lab))
    launch = [warm_server()[0] / "torchrun", "--nproc-per-node", ranks, "--rdzv-backend", "loopback", "train.py"]
    command(
        *launch,
        "--model",
        "tied",
        "--data",
        "tokens.pt",
        "--out",
        "out",
        "--steps",
        3,
        "--lr",
        1e-3,
        *options,
        cwd=tmp_path,
    )

    data, optimizer, alone = torch.load(tmp_path / "tokens.pt"), torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for rows in torch.arange(24).split(8):
        loss = model(data["input_ids"][rows], labels=data["labels"][rows]).loss
        loss.backward()
        alone.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    curve = json.loads((tmp_path / "out/curve.json").read_text())
    torch.testing.assert_close(torch.tensor(curve), torch.tensor(alone), atol=1e-5, rtol=0)
    saved, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), data["input_ids"][:2]
    torch.testing.assert_close(saved(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
