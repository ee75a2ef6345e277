from dataclasses import replace

import torch

from stillhouse.kernels.head import passes_triton
from stillhouse.kernels.head.dense import DenseHead
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.head.topk import find_topk
from stillhouse.kernels.head.vocabulary import LogitBuffer, VocabShard, cut_into_chunks
from tests.kernels.launches import empty


def launch(model, tokens, softcap):
    hidden, labels = empty(tokens, 64, dtype=model.dtype), empty(tokens, dtype=torch.long)
    vocab = VocabShard(empty(model.vocab, 64, dtype=model.dtype), 0, model.vocab, softcap=softcap)
    # With a sampler at a third temperature, the kernels take every branch.
    temperatures = {"logprobs": 1.0} | ({"policy_logprobs": 0.7} if softcap else {})
    top = find_topk(hidden, vocab, 4, 2.0, passes_triton)
    options = DistillationOptions(model.divergence, temperature=2.0)
    buffer = LogitBuffer(vocab, tokens)
    passes_triton.scale_and_round(hidden.float(), empty(dtype=torch.float32), model.dtype)
    for head in (
        SparseHead(replace(vocab, softcap=None), passes_triton, labels=labels),
        SparseHead(vocab, passes_triton, top.ids, 2.0, labels, temperatures),
        DenseHead(vocab, passes_triton, hidden, vocab, options, labels, temperatures),
    ):
        for rows in cut_into_chunks(slice(0, tokens), hidden.device):
            reading = head.read(buffer.project(hidden[rows]), rows, for_gradient=True)
            reading.write_gradient([torch.empty_like(leaf) for leaf in reading.leaves])
