"""How large each input is."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int  # of the student. The teacher is half as wide again
    layers: int
    vocab: int
    experts: int
    batch_size: int  # samples in a step
    length: int  # samples have from a quarter of so many tokens to all, and a third of each is its prompt
    new_tokens: int  # in a sampled answer
    rows: int  # that a command reads
    launch_rows: int  # that are tokenized before step 1
    peer_tokens: int  # the most in a peer's padded batch


# By name, then by device.
SIZES = {
    "small": {
        "cpu": Size(256, 4, 4096, 8, 8, 128, new_tokens=16, rows=32, launch_rows=1000, peer_tokens=512),
        "cuda": Size(1024, 4, 32_768, 16, 16, 512, new_tokens=32, rows=256, launch_rows=1000, peer_tokens=8192),
    },
    "large": {
        "cpu": Size(512, 4, 8192, 16, 4, 512, new_tokens=64, rows=48, launch_rows=10_000, peer_tokens=1024),
        "cuda": Size(2048, 4, 65_536, 32, 16, 2048, new_tokens=256, rows=512, launch_rows=10_000, peer_tokens=8192),
    },
}
