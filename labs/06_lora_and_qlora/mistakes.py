"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "lora_linear": [
        ("torch.zeros(base.out_features, rank)", "torch.randn(base.out_features, rank)", "B must start at zero"),
        ("self.base.requires_grad_(False)", "pass", "Freeze the base"),
        ("self.scale = alpha / rank", "self.scale = alpha", "Divide alpha"),
        ("self.base(x) + ", "self.base(x).detach() + ", "None of it came through the base"),
        (
            "self.base(x) + self.scale * (x @ self.A.T) @ self.B.T",
            "x @ (self.base.weight + self.scale * self.B @ self.A).T + self.base.bias",
            "as large as the weight",
        ),
        ("torch.randn(rank, base.in_features)", "torch.ones(rank, base.in_features)", "start alike"),
    ],
    "merged_weight": [
        ("weight + alpha / len(A) * B @ A", "weight + B @ A", "belongs in the merge"),
        ("weight + alpha / len(A) * B @ A", "weight.add_(alpha / len(A) * B @ A)", "in place"),
    ],
    "quantize_nf4": [
        ("blocks.abs().amax(dim=1)", "blocks.amax(dim=1)", "absolute value"),
        (".clamp(min=1e-30)", "", "0 / 0"),
        ("reshape(-1, block)", "reshape(-1, 64)", "Use the block"),
        ("1e-30), levels)", "1e-30), NF4)", "Use the levels"),
    ],
    "dequantize_nf4": [
        ("NF4[codes] * scales[:, None]", "NF4[codes]", "by its scale"),
        ("[:, None]).view(shape)", "[:, None])", "weight's shape"),
    ],
    "double_quantize": [
        ("quantize_nf4(scales - mean,", "quantize_nf4(scales,", "Subtract the mean"),
        ("levels, block=256)", "levels)", "groups of 256"),
    ],
    "qlora_script": [
        ("trainer.is_fsdp_enabled and", "False and", "100% of the quantized", "so does FSDP2, and the base is sharded"),
        (
            "bnb_4bit_quant_storage=torch.uint8",
            "bnb_4bit_quant_storage=dtype",
            "reads as NaN",
            "so does FSDP2, and the base is sharded",
        ),
        ('bnb_4bit_quant_type="nf4",', "", "fp4"),
        ('"all-linear"', '["q_proj", "v_proj"]', "has no adapter"),
        ("args.model, dtype=dtype", "args.model", "in fp32"),
        (
            "logging_steps=10,",
            "seed=os.getpid(),",
            "different random adapters",
            "DDP trains the adapter that one process would",
        ),
        ('== "true":', '== "never":', "fallen back to DDP", "so does FSDP2, and the base is sharded"),
        ("use_cpu=not on_gpu,", "", "use_cpu=True", "DDP trains the adapter that one process would"),
        ("logging_steps=10,", "completion_only_loss=False,", "prompts should not"),
    ],
}

STYLES = {
    "quantize_nf4": [("    return nearest", "    scales = torch.where(scales > 0, scales, 1.0)\n    return nearest")]
}

RIGHT_MUTANTS = {
    "qlora_script": {
        "SFTConfig without output_dir=args.out": "The adapter is saved to --out by name, so the trainer's own folder is not used.",
        "SFTConfig without logging_steps=10": reasons.ONLY_PRINTED,
        "SFTConfig without save_strategy='no'": "The trainer then also writes a checkpoint, which the brief allows.",
        "SFTConfig without disable_tqdm=True": reasons.ONLY_PRINTED,
        "config.distributed_state.distributed_type = DistributedType.MULTI_GPU -> pass": "The two lines set the same shared state, so either one is enough.",
        "PartialState().distributed_type = DistributedType.MULTI_GPU -> pass": "The two lines set the same shared state, so either one is enough.",
        "torch._C._get_accelerator = lambda: torch.device('cpu') -> pass": reasons.ONLY_ON_A_MAC,
        "BitsAndBytesConfig without load_in_4bit=True": "transformers takes 4 bits unless it is asked for 8.",
        "BitsAndBytesConfig without bnb_4bit_compute_dtype=dtype": reasons.ONLY_ON_A_GPU,
        "BitsAndBytesConfig without bnb_4bit_quant_storage=torch.uint8": "uint8 is the default.",
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "LoraConfig without task_type='CAUSAL_LM'": "PEFT then wraps the model in its general class, which trains the same adapter.",
        "layer.quant_state = layer.weight.quant_state -> pass": "bitsandbytes has already put the scales on the layer.",
        "trainer.accelerator.wait_for_everyone() -> pass": reasons.CLEAN_EXIT,
        "trainer.accelerator.end_training() -> pass": reasons.CLEAN_EXIT,
    },
    "lora_linear": {
        "in __init__: torch.randn(rank, base.in_features) / base.in_features ** 0.5 -> torch.randn(rank, base.in_features) * base.in_features ** 0.5": "The brief does not say how large A's random values are.",
    },
}
