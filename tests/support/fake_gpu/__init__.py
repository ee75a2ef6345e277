"""A fake GPU: the CPU computes, and each tensor is marked as the device's or the host's.

    marks.py    where each storage lies, and what `tensor.device`, `.to()` and the like make of that
    rules.py    which operations CUDA refuses when their tensors lie in both places
    runtime.py  `torch.cuda`, NCCL, Triton and CUDA graphs
    jobs.py     whole jobs, drawn from a seed

It finds tensors in the wrong place. It knows nothing of streams, of a GPU's arithmetic or of what is inside a kernel.
"""
