"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "shard_model": [
        ("    fully_shard(model, mesh=mesh)", "", "needs a fully_shard too"),
        ("in model.model.layers:", "in []:", "Shard each layer", "one layer is gathered at a time"),
        (
            "fully_shard(layer, mesh=mesh)",
            "fully_shard(layer, mesh=mesh, reshard_after_forward=False)",
            "Let them reshard",
            "one layer is gathered at a time",
        ),
        ("fully_shard(layer, mesh=mesh)", "fully_shard(layer)", "Pass the mesh in every call"),
    ],
    "hybrid_mesh": [
        (
            "(dist.get_world_size() // node_size, node_size)",
            "(node_size, dist.get_world_size() // node_size)",
            "last dimension",
        ),
        (
            '(dist.get_world_size() // node_size, node_size), mesh_dim_names=("replicate", "shard")',
            "(dist.get_world_size(),)",
            "two dimensions",
        ),
        (', mesh_dim_names=("replicate", "shard")', "", "no names"),
    ],
    "fsdp_config": [
        ("num_processes: 16", "num_processes: 8", "all nodes"),
        ("forward: false", "forward: SHARD_GRAD_OP", "FSDP1"),
        ("num_machines: 2", "num_machines: 2\nuse_cpu: true", "use_cpu"),
        ("  fsdp_version: 2", "  fsdp_version: 2\n  fsdp_offload_params: true", "scarce RAM"),
    ],
    "deepspeed_config": [
        ("global_batch // (gpus * batch)", "global_batch // batch", "GPUs x micro-batch"),
        ('"offload_optimizer"', '"offload_optimiser"', "offload_optimizer"),
        ("global_batch // (gpus * batch)", '"auto"', "write the value"),
    ],
    "load_sharded": [
        (
            '{"model": model_state, "optimizer": optimizer_state}, checkpoint_id',
            '{"model": model_state}, checkpoint_id',
            "running means",
        ),
        ("dcp.load(", "dict(", "still the fresh model"),
        ("    set_state_dict(", "    dict(a=0) or (lambda *_, **__: 0)(", "learning rate is"),
    ],
    "fsdp_script": [
        (
            "args.model, dtype=torch.float32",
            "args.model, dtype='auto'",
            "Load the model in fp32",
            "bf16, with master weights",
        ),
        ("reduce_dtype=torch.float32", "reduce_dtype=None", "averaged in bf16", "bf16, with master weights"),
        (
            "[*model.model.layers, model]",
            "[model]",
            "gathered at once",
            "layer by layer, with activation checkpointing",
        ),
        (
            "model.activation_checkpointing_enable()",
            "pass",
            "checkpointing is off",
            "layer by layer, with activation checkpointing",
        ),
        (
            "torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm)",
            "pass",
            "--max-norm is 0.3",
            "layer by layer, with activation checkpointing",
        ),
        (
            "/checkpoint-{step}/.metadata",
            "/checkpoint-{step}",
            "metadata",
            "killed in a save, it resumes on three ranks",
        ),
        ("done = max(saved, default=0)", "done = 0", "from step 0", "killed in a save, it resumes on three ranks"),
        (
            "max(saved, default=0)",
            "max(saved, default=0, key=str)",
            "from step 5",
            "killed in a save, it resumes on three ranks",
        ),
        ("done = max(", "get_state_dict(model, optimizer)\ndone = max(", "before training began"),
        ("(step + 1) % args.save_every", "step % args.save_every", "saved after the steps [1, 3]"),
        (
            "mp_policy=policy",
            "mp_policy=policy, reshard_after_forward=False",
            "Let them reshard",
            "layer by layer, with activation checkpointing",
        ),
        (
            'dcp.load({"model": model_state, "optimizer": optimizer_state}',
            'dcp.load({"model": model_state}',
            "FAIL  killed in a save",
            "killed in a save, it resumes on three ranks",
        ),
    ],
    "deepspeed_script": [
        ('"stage": 3', '"stage": 2', "stage 2"),
        (
            '"gradient_clipping": args.max_norm',
            '"gradient_clipping": 0.0',
            "--max-norm is 0.3",
            "three ranks, with clipping",
        ),
        ("with deepspeed.zero.GatheredParameters(list(model.parameters())):", "if True:", "gather it first"),
    ],
}

STYLES = {
    "shard_model": [
        (
            "    fully_shard(model, mesh=mesh)",
            "    fully_shard(model.model.norm, mesh=mesh)\n    fully_shard(model, mesh=mesh, reshard_after_forward=True)",
        )
    ],
    "deepspeed_config": [
        ('"gradient_accumulation_steps": global_batch // (gpus * batch),', ""),
        ('"train_batch_size": global_batch,', ""),
    ],
    "fsdp_config": [("  fsdp_state_dict_type: SHARDED_STATE_DICT\n", "")],
}

RIGHT_MUTANTS = {
    "fsdp_script": {
        "if torch.cuda.is_available(): -> pass": reasons.ONLY_ON_A_GPU,
        "device = torch.device('cuda', int(os.environ['LOCAL_RANK'])) -> pass": reasons.ONLY_ON_A_GPU,
        "torch.cuda.set_device(device) -> pass": reasons.ONLY_ON_A_GPU,
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "fully_shard without mesh=mesh": "FSDP2's default mesh has all the ranks, as ours has.",
        "1 -> 2 in args.steps + 1": "It looks for one more checkpoint, which does not exist.",
        "set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state) -> pass": "The tensors are loaded in place, and the learning rate never changes.",
        "model(data['input_ids'][mine].to(device), use_cache=False).logits[:, :-1].float() -> model(data['input_ids'][mine].to(device), use_cache=False).logits[:, :-1]": "The loss is a little less exact in bf16, which the brief allows.",
        "model without use_cache=False": "Activation checkpointing turns the cache off anyway.",
        "data['input_ids'][mine].to(device) -> data['input_ids'][mine]": reasons.ONLY_ON_A_GPU,
        "data['labels'][mine, 1:].to(device) -> data['labels'][mine, 1:]": reasons.ONLY_ON_A_GPU,
        "StateDictOptions without cpu_offload=True": "Every rank then holds the whole weights, which takes more memory but saves the same model.",
        "dist.barrier() -> pass": reasons.CLEAN_EXIT,
        "dist.destroy_process_group() -> pass": reasons.CLEAN_EXIT,
    },
    "deepspeed_script": {
        "deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False -> pass": "It only saves time, and the check turns that operator off itself.",
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "engine without use_cache=False": "The cache is made and never read, which only wastes memory.",
        "data['input_ids'][mine].to(engine.device) -> data['input_ids'][mine]": reasons.ONLY_ON_A_GPU,
        "data['labels'][mine, 1:].to(engine.device) -> data['labels'][mine, 1:]": reasons.ONLY_ON_A_GPU,
        "dist.barrier() -> pass": reasons.CLEAN_EXIT,
        "dist.destroy_process_group() -> pass": reasons.CLEAN_EXIT,
    },
}
