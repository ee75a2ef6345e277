"""Compiles every kernel for one GPU target and prints JSON. A process of its own, since the tests interpret Triton."""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stillhouse.kernels.head import passes_triton
from stillhouse.kernels.layer import layer_triton
from stillhouse.kernels.optim import update_triton

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
NARROW = {
    "logits",
    "student",
    "teacher",
    "x",
    "added",
    "total",
    "out",
    "weight",
    "grad",
    "grad_total",
    "wide",
    "rounded",
}
SCALARS = ("scale", "beta", "eps", "offset", "grad_factor", "rate", "kept", "step_size", "correction")


def head_variants(everything):
    for dtype, width, cap in [("bf16", 151_936, 0.0), ("fp16", 256_000, 30.0), ("fp32", 50_257, 0.0)]:
        if everything or cap:
            sparse = {"WIDTH": width, "BLOCK": passes_triton.SPARSE_BLOCK, "num_warps": passes_triton.WARPS}
            yield passes_triton.block_peaks_kernel, dtype, sparse | {"SIZE": 32}
            for kernel in (passes_triton.row_sums_kernel, passes_triton.sparse_gradient_kernel):
                for scales in (1, 3) if everything else (3,):
                    yield kernel, dtype, sparse | {"CAP": cap, "SCALES": scales}
            for divergence in range(3) if everything else (2,):
                dense = sparse | {
                    "BLOCK": passes_triton.DENSE_BLOCK,
                    "CAP": cap,
                    "TEACHER_CAP": cap,
                    "DIVERGENCE": divergence,
                }
                yield passes_triton.dense_sums_kernel, dtype, dense
                yield passes_triton.dense_gradient_kernel, dtype, dense | {"LABEL_SCALES": divergence}


def layer_variants(everything):
    tiles = {"TILES": layer_triton.TILES_PER_PROGRAM}
    for width, size, half, norms in [(2048, 128, 64, True), (8192, 256, 32, True), (576, 80, 40, False)][
        : 3 if everything else 1
    ]:
        norm, rope = layer_triton.tiling(width) | {"ADDS": norms}, layer_triton.rope_tiling(12, size, half, norms)
        yield from (
            (layer_triton.norm_forward_kernel, "bf16", norm),
            (layer_triton.norm_backward_kernel, "bf16", norm | tiles),
        )
        yield from (
            (layer_triton.rope_forward_kernel, "bf16", rope),
            (layer_triton.rope_backward_kernel, "bf16", rope | tiles),
        )
        for kernel in (layer_triton.gate_forward_kernel, layer_triton.gate_backward_kernel):
            yield kernel, "bf16", {"WIDTH": 3 * width, "BLOCK": layer_triton.GATE_BLOCK, "GELU": not norms}
    yield update_triton.adamw_kernel, "bf16", {"BLOCK": update_triton.BLOCK, "ROUNDS": True}


def argument_type(kernel, name, dtype):
    if name.isupper():
        return "constexpr"
    if name in NARROW and (kernel, name) != (update_triton.adamw_kernel, "grad"):
        return f"*{dtype}"
    if name.endswith(("stride", "count")):
        return "i32"
    return "*i64" if name == "label_columns" else "fp32" if name.startswith(SCALARS) else "*fp32"


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {key.lower(): int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}


def main(target):
    """sm_90 gets every branch; the others get the fullest."""
    results = []
    for kernel, dtype, settings in (*head_variants(target == "sm_90"), *layer_variants(target == "sm_90")):
        constants = {name: value for name, value in settings.items() if name.isupper()}
        signature = {name: argument_type(kernel, name, dtype) for name in kernel.arg_names}
        # What a real launch knows about its pointers and strides.
        aligned = [i for i, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or name.endswith("stride")]
        source = ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
        built = triton.compile(source, GPUTarget(*TARGETS[target]), {"num_warps": settings.get("num_warps", 4)})
        binary = built.asm["hsaco" if target == "gfx942" else "cubin"]
        usage = resources(binary) if target == "sm_90" else {}
        results.append({"kernel": kernel.__name__, "dtype": dtype, **constants, "bytes": len(binary), **usage})
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
