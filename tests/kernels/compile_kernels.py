"""Compiles the kernels for one GPU target and prints JSON. A process of its own, since the tests interpret Triton.

The real functions are called on meta tensors, so each kernel gets the settings and the specialization of a real launch.
Usage: python -m tests.kernels.compile_kernels TARGET [AREA ...], where an area is a module of `launches`.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections import namedtuple
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.kernels import launches

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# The first is for every target. Between them they reach every row of the launch tables.
Model = namedtuple("Model", "dtype hidden mlp heads kv dim pairs vocab norms divergence")
MODELS = [
    Model(torch.bfloat16, 2048, 6144, 16, 8, 128, 64, 151_936, True, "jsd"),
    Model(torch.float16, 8192, 2560, 32, 4, 256, 32, 256_000, True, "forward_kl"),
    Model(torch.float32, 576, 256, 9, 3, 80, 35, 50_257, False, "reverse_kl"),
    Model(torch.bfloat16, 4096, 24, 32, 8, 128, 64, 1000, False, "total_variation"),
    Model(torch.bfloat16, 128, 256, 2, 1, 64, 32, 8000, False, "forward_kl"),
]
FIRST_LENGTHS = [300]
LATER_LENGTHS = [1, 2, 15, 16, 17, 64, 1023, 4097, 8192]


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {key.lower(): int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}


def main(target, *areas):
    areas = areas or [module.name for module in pkgutil.iter_modules(launches.__path__)]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget(*TARGETS[target]),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    built, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        if binary.hash not in built:
            code = binary.asm["hsaco" if target == "gfx942" else "cubin"]
            row = {"kernel": kernel.__name__, **constants, "first_length": length, "bytes": len(code)}
            row |= {"shared": binary.metadata.shared, "is_late": length in LATER_LENGTHS}
            row["has_wgmma"] = "wgmma" in binary.asm.get("ptx", "")
            built[binary.hash] = row | ({} if target == "gfx942" else resources(code))

    JITFunction.run = compile_only
    for number, model in enumerate(MODELS if target == "sm_90" else MODELS[:1]):
        softcap = 30.0 if number == 1 or target != "sm_90" else None
        for length in FIRST_LENGTHS + LATER_LENGTHS:
            for area in areas:
                importlib.import_module(f"{launches.__name__}.{area}").launch(model, length, softcap)
    print(json.dumps(list(built.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
