import pytest
import torch

from stillhouse.core.utils.names import matching_names
from tests.support.models import build_model, make_pack


@pytest.mark.parametrize(
    ("family", "freeze", "frozen"),
    [
        ("mistral", {"vocab": True}, "embed_tokens|lm_head"),
        ("llama", {"all_but_last_n_layers": 1}, r"layers\.[012]\."),
        ("llama", {"vocab": True, "all_but_last_n_layers": 0}, r"embed_tokens|layers"),
        ("qwen2", {"patterns": ["k_proj", "*.up_proj.weight", "q_proj.bias"]}, r"k_proj|up_proj|q_proj\.bias"),
        ("llama", {"patterns": ["lm_head"]}, "embed_tokens"),
        ("mistral", {"patterns": ["model"]}, r"^model\."),
        ("gpt2", {"vocab": True, "patterns": [r"h\.[01]\.attn", "ln_f.bias"]}, r"wte|h\.[01]\.attn|ln_f\.bias"),
    ],
)
def test_frozen_weights_stay_and_the_rest_get_their_gradient(bench, family, freeze, frozen):
    bench.check_parity({"model.path": bench.zoo(family), "model.freeze": freeze}, frozen=frozen)


def test_backward_stops_below_the_lowest_trainable_weight(zoo):
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            model.forward(0, torch.arange(9), make_pack([9]))
        return sum(sizes)

    def last_layer_only(layers):
        return build_model(zoo(num_hidden_layers=layers), is_trainable=lambda name: f"layers.{layers - 1}." in name)

    deep = last_layer_only(4)
    assert saved_bytes(deep) == saved_bytes(last_layer_only(1)) > 0
    assert all(hasattr(weight, "grad") == weight.trainable for weight in deep.weights)


def test_projections_are_fused_unless_freezing_parts_them(zoo):
    whole = build_model(zoo()).chunks[0].layers[0]
    assert [len(weight.boxes) for weight in whole.mixer.qkv.weights + whole.feed_forward.up.weights] == [3, 2]
    parted = build_model(zoo(), is_trainable=lambda name: "q_proj" in name).chunks[0].layers[0]
    assert [len(weight.boxes) for weight in parted.mixer.qkv.weights] == [1, 2]


@pytest.mark.parametrize(
    ("freeze", "named"),
    [
        ({"patterns": ["qproj"]}, "'qproj' matches no weight"),
        ({"patterns": ["(q"]}, "regular expression"),
        ({"patterns": ["*"]}, "no weight to train"),
        ({"all_but_last_n_layers": 5}, "4 layers"),
    ],
)
def test_bad_freezing(bench, freeze, named):
    assert named in bench.refused({"model.freeze": freeze})


@pytest.mark.parametrize("pattern", ["layers.1", "layers.1.", "model.layers.1.*", r"layers\.1\.", "*.1.mlp"])
def test_layer_one_is_not_layer_ten(pattern):
    names = ["model.layers.1.mlp.weight", "model.layers.10.mlp.weight"]
    assert matching_names(pattern, names, {}, "key") == {names[0]}
