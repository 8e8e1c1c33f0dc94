"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "support_bot": [
        ('"strategy": "hsdp", "shard_size": 4', '"strategy": "ddp"', "does not fit"),
        ('"batch": 4', '"batch": 2', "Yours takes 16"),
        ('"gpus": 8', '"gpus": 4, "grad_accum": 2, "optimizer": "sgd"', "cannot choose optimizer"),
        ('"RTX-4090"', '"A6000"', "times the best"),
        ('"RTX-4090"', '"H100"', "cards on offer"),
    ],
    "legal_model": [
        ('"grad_accum": 32', '"batch": 2, "grad_accum": 16, "checkpointing": False', "does not fit"),
        ('"grad_accum": 32', '"grad_accum": 32, "checkpointing": "no"', "True or False"),
        ('**axes, "grad_accum": 32', '**axes | {"tp_size": 8}, "batch": 4, "grad_accum": 16', "times the best"),
        ('"zero1", **axes, "grad_accum": 32', '"fsdp2"', "you have 20"),
        (
            '"gpus": 64, "strategy": "zero1", **axes, "grad_accum": 32',
            '"gpus": 32, **axes, "batch": 4, "grad_accum": 16',
            "whether it fits",
        ),
        ('"gpus": 64', '"gpus": 64, "method": "lora"', "method must be full"),
    ],
    "code_reader": [
        ('"cp_size": 8', '"cp_size": 16, "grad_accum": 2', "ring send"),
        ('"cp_size": 8', '"cp_size": 4', "Yours takes 4"),
        ('"gpus": 16', '"gpus": 64', "You can rent 8 or 16 or 32"),
    ],
    "capstone_script": [
        ("(world_size * loss).backward()", "loss.backward()", "0.25x one process's"),
        ('["labels"][rows], args', '["input_ids"][rows], args', "Are the labels shifted"),
        ('["labels"][rows], args.micro_batch', '["labels"][rows], 2', "Does it use every option?"),
    ],
}
STYLES = {
    "support_bot": [
        (
            '8, "method": "qlora", "strategy": "hsdp", "shard_size": 4',
            '4, "method": "QLoRA", "strategy": "fsdp2", "grad_accum": 2',
        )
    ],
    "code_reader": [('"fsdp2", "cp_size": 8, "reshard": False', '"zero1", "tp_size": 8, "sequence_parallel": True')],
}

RIGHT_MUTANTS = {
    "capstone_script": {
        "in backward: dist.get_world_size() is fixed": "The brief fixes four ranks.",
        "in backward: world_size is fixed": "The brief fixes four ranks.",
        "in validate: dist.get_world_size() is fixed": "The brief fixes four ranks.",
        "in validate: world_size is fixed": "The brief fixes four ranks.",
        "in summed_loss: model without use_cache=False": "The cache is filled and dropped, which changes no result.",
        "in over_all_ranks: tensor without dtype=torch.float64": "These sums are precise enough in fp32.",
        "in validate: -len(ids) -> len(ids)": "The number of rows is still even, so the two ranks that share the weights do equally many passes.",
        "in validate: model.reshard() -> pass": "The next step then starts with the root's weights already gathered, and they have not changed.",
        "in save: 0 -> 1 in dist.get_rank() == 0": "Any one rank can write the marker.",
        "in resume: 1 -> 2 in range(steps + 1)": "It also looks for a checkpoint after the last step, and there is none.",
        "in resume: set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments) -> pass": "dcp.load has already filled these tensors in place.",
        "in main: dist.init_process_group('gloo') -> pass": "init_device_mesh then starts the process group itself.",
        "in main: from_pretrained without dtype=torch.float32": "The check's model is stored in fp32.",
        "in main: from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "in main: StateDictOptions without cpu_offload=True": "The weights are on the CPU anyway. The other ranks then also get a copy.",
        "in main: dist.barrier() -> pass": reasons.CLEAN_EXIT,
        "in main: dist.destroy_process_group() -> pass": reasons.CLEAN_EXIT,
    },
}
