MISTAKES = {
    "lora_linear": [
        ("torch.zeros(base.out_features, rank)", "torch.randn(base.out_features, rank)", "B must start at zero"),
        ("self.base.requires_grad_(False)", "pass", "Freeze the base"),
        ("self.scale = alpha / rank", "self.scale = alpha", "Divide alpha"),
    ],
    "merged_weight": [
        ("weight + alpha / len(A) * B @ A", "weight + B @ A", "belongs in the merge"),
        ("weight + alpha / len(A) * B @ A", "weight.add_(alpha / len(A) * B @ A)", "in place"),
    ],
    "quantize_nf4": [
        ("blocks.abs().amax(dim=1)", "blocks.amax(dim=1)", "absolute value"),
        (".clamp(min=1e-30)", "", "0 / 0"),
    ],
    "dequantize_nf4": [
        ("NF4[codes] * scales[:, None]", "NF4[codes]", "by its scale"),
        ("[:, None]).view(shape)", "[:, None])", "weight's shape"),
    ],
    "double_quantize": [
        ("quantize_nf4(scales - mean,", "quantize_nf4(scales,", "Subtract the mean"),
        ("levels, block=256)", "levels)", "groups of 256"),
    ],
}
