"""Try a lab's training script on a model that the lab does not show: it has a tied head, and no per-head norms."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from labkit import planner
from labkit.classroom import build
from labkit.finetune.models import tiny
from tests.support import command, warm_server


def script_of(lab):
    (cell,) = [cell for cell in build.solved(lab).cells if cell.source.startswith("%%writefile train_")]
    return cell.source.partition("\n")[2]


def require_same_as_one_process(lab, tmp_path, ranks, *options):
    tiny.save_task(tmp_path)
    torch.manual_seed(0)
    config = planner.config_of("tiny") | {"model_type": "llama", "tie_word_embeddings": True, "num_hidden_layers": 3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.save_pretrained(tmp_path / "tied")
    (tmp_path / "train.py").write_text(script_of(lab))
    launch = [warm_server()[0] / "torchrun", "--nproc-per-node", ranks, "--rdzv-backend", "loopback", "train.py"]
    files = ["--model", "tied", "--data", "tokens.pt", "--out", "out"]
    command(*launch, *files, "--steps", 3, "--lr", 1e-3, *options, cwd=tmp_path)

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
