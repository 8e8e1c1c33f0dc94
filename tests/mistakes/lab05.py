MISTAKES = {
    "shard_model": [
        ("    fully_shard(model, mesh=mesh)", "", "needs a fully_shard too"),
        ("in model.model.layers:", "in []:", "Shard each layer"),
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
    ],
    "fsdp_config": [
        ("num_processes: 16", "num_processes: 8", "all nodes"),
        ("forward: false", "forward: SHARD_GRAD_OP", "FSDP1"),
    ],
    "deepspeed_config": [
        ("global_batch // (gpus * batch)", "global_batch // batch", "GPUs x micro-batch"),
        ('"offload_optimizer"', '"offload_optimiser"', "offload_optimizer"),
    ],
    "load_sharded": [
        (
            '{"model": model_state, "optimizer": optimizer_state}, checkpoint_id',
            '{"model": model_state}, checkpoint_id',
            "running means",
        ),
        ("dcp.load(", "dict(", "differ from the reference"),
    ],
}
