"""Latent attention as data. `latent_attention.py` computes it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """All heads' keys and values are projected up from one narrow vector per token, the latent.

    Rope turns only the last features of a query or a key. For keys those come straight from the token, and all heads
    share them.
    """

    query_rank: int | None  # queries have a latent of their own, of this width. None: they are projected directly
    kv_rank: int  # the width of the latent
    rope_dim: int  # the features of a head that rope turns
    value_dim: int
    interleaved: bool  # rope pairs neighbouring features, and not the two halves
    norm_eps: float  # of the RMSNorm of each latent


@dataclass(frozen=True, kw_only=True)
class LatentNames:
    """The modules of latent attention, relative to its layer."""

    query: str  # where queries have no latent
    query_down: str
    query_norm: str
    query_up: str
    kv_down: str  # gives the latent, and then the keys' rope features
    kv_norm: str
    kv_up: str  # gives each head's other key features, and then its value
