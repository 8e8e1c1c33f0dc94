"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "round_e4m3": [
        (".clamp(min=-6)", ".clamp(min=-60)", "step stays at"),
        ("(x / step).round()", "(x / step + 0.5).floor()", "even step"),
        ("(x / step).round() * step", "x.to(torch.float8_e4m3fn).float()", "library's own"),
    ],
    "scale_per_tensor": [
        ("x.abs().max().clamp", "x.max().clamp", "absolute value"),
        (".clamp(min=1e-30) / 448", " / 448", "divided by 0"),
    ],
    "mx_quantize": [
        (".log2().floor() - 8", ".log2().floor()", "Subtract 8"),
        (".double().log2()", ".log2()", "use double"),
        (".log2().floor() - 8", ".log2().ceil() - 8", "down, not up"),
        (".log2().floor() - 8", ".div(448).log2().ceil()", "NVIDIA's rule"),
    ],
    "aligned_layout": [
        ("(counts + alignment - 1) //", "(counts + alignment) //", "needs no padding"),
        ("padding.cumsum(0) - padding", "0 * padding", "after the padding"),
    ],
    "mxfp8_linear": [
        ("rounded(grad_y) @ rounded(weight.T).T", "rounded(grad_y) @ rounded(weight)", "must run along the outputs"),
        ("rounded(grad_y) @ rounded(weight.T).T", "grad_y @ weight", "Neither factor"),
        (
            "grad_x = rounded(grad_y) @",
            "up = 2 ** (grad_y.abs().amax(dim=1, keepdim=True) / 448).log2().ceil()\n"
            "        grad_x = (round_e4m3(grad_y / up) * up) @",
            "another rule",
        ),
        ("pack(x.T)", "pack(Mxfp8Linear.rounded(x).T)", "rounded twice"),
        (
            "        ctx.save_for_backward(weight,",
            "        ctx.x = x\n        ctx.save_for_backward(weight,",
            "bytes for each value",
        ),
    ],
}

STYLES = {
    "mxfp8_linear": [
        (
            "        values, exponents = mx_quantize(filled)\n",
            "        blocks = filled.reshape(-1, 32)\n"
            "        exponents = (blocks.abs().amax(dim=1) / 448).double().log2().ceil().clamp(min=-127)\n"
            "        values = round_e4m3((blocks / 2 ** exponents[:, None]).float())\n",
        )
    ]
}

RIGHT_MUTANTS = {
    "mx_quantize": {
        "in mx_quantize: (blocks / 2 ** exponents[:, None]).float() -> blocks / 2 ** exponents[:, None]": "The values are the same in double.",
    },
    "mxfp8_linear": {
        "in pack: exponents.reshape(len(matrix), -1, 1).to(torch.int8) -> exponents.reshape(len(matrix), -1, 1)": "The exponents are one value in 32, so x still takes little more than a byte for each value.",
        "in unpack: (values.double() * 2 ** exponents.double()).float() -> values.double() * 2 ** exponents.double()": "The products are then computed in double, from the same rounded values.",
    },
}
