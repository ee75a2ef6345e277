"""Compiles every kernel for one GPU target and prints JSON. A process of its own, since the tests interpret Triton."""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stillhouse.kernels import passes_triton

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def variants(target):
    """Kernel name, logits type and constants. sm_90 gets every branch; the others get the fullest."""
    everything = target == "sm_90"
    for dtype, width, cap in [("bf16", 151_936, 0.0), ("fp16", 256_000, 30.0), ("fp32", 50_257, 0.0)]:
        if everything or cap:
            for name in ("row_sums_kernel", "sparse_gradient_kernel"):
                for scales in (1, 3) if everything else (3,):
                    yield (
                        name,
                        dtype,
                        {"WIDTH": width, "BLOCK": passes_triton.SPARSE_BLOCK, "CAP": cap, "SCALES": scales},
                    )
            for divergence in range(3):
                dense = {"WIDTH": width, "BLOCK": passes_triton.DENSE_BLOCK, "CAP": cap, "TEACHER_CAP": cap}
                yield "dense_sums_kernel", dtype, dense | {"DIVERGENCE": divergence}
                yield "dense_gradient_kernel", dtype, dense | {"DIVERGENCE": divergence, "LABEL_SCALES": divergence}


def argument_type(name, dtype):
    if name.isupper():
        return "constexpr"
    if name in ("logits", "student", "teacher"):
        return f"*{dtype}"
    if name.endswith("stride"):
        return "i32"
    return "*i64" if name == "label_columns" else "fp32" if name.startswith(("scale", "beta")) else "*fp32"


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {key.lower(): int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}


def main(target):
    results = []
    for name, dtype, constants in variants(target):
        kernel = getattr(passes_triton, name)
        signature = {argument: argument_type(argument, dtype) for argument in kernel.arg_names}
        # What a real launch knows about its pointers and strides.
        aligned = [i for i, kind in enumerate(signature.values()) if kind.startswith("*") or kind == "i32"]
        source = ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
        built = triton.compile(source, target=GPUTarget(*TARGETS[target]), options={"num_warps": passes_triton.WARPS})
        binary = built.asm["hsaco" if target == "gfx942" else "cubin"]
        usage = resources(binary) if target == "sm_90" else {}
        results.append({"kernel": name, "dtype": dtype, **constants, "bytes": len(binary), **usage})
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
