import base64

import pytest

from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.data.tokens.tokenizer import load_tokenizer
from tests.support.byte_level import STEPS, file_ids, write_json, write_tokenizer


def load(folder):
    return load_tokenizer(folder, trust_remote_code=False)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mistral"])
@pytest.mark.parametrize(
    "declared", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer", "PreTrainedTokenizerFast"]
)
def test_the_file_decides_whatever_class_is_declared(tmp_path, declared, model_type):
    write_json(write_tokenizer(tmp_path, tokenizer_class=declared) / "config.json", {"model_type": model_type})
    tokenizer = load(tmp_path)
    text = f"{STEPS} e\u0301"  # Qwen2's class would compose the accent
    assert tokenizer.encode(text) == file_ids(tmp_path, text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer) == 262


@pytest.mark.parametrize(
    ("declared", "add_bos_token", "bos"),
    [("LlamaTokenizerFast", True, [0]), ("LlamaTokenizerFast", False, []), ("GPT2Tokenizer", True, [])],
)
def test_add_bos_token_counts_where_it_did_in_transformers_4(tmp_path, declared, add_bos_token, bos):
    write_tokenizer(tmp_path, tokenizer_class=declared, add_bos_token=add_bos_token)
    assert load(tmp_path).encode(STEPS) == bos + file_ids(tmp_path, STEPS)


def test_files_that_name_no_special_token_get_those_of_their_model_type(tmp_path):
    (write_tokenizer(tmp_path) / "special_tokens_map.json").unlink()
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 1024})
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    assert load(tmp_path).eos_token_id == 0


def test_a_tekken_file_gives_way_to_tokenizer_json_and_loads_alone(tmp_path):
    vocab = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [
        {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(["<unk>", "<s>", "</s>"])
    ]
    sizes = {"pattern": r"\S+|\s", "default_vocab_size": 259, "default_num_special_tokens": 3, "version": "v7"}
    write_json(tmp_path / "tekken.json", {"config": sizes, "vocab": vocab, "special_tokens": special})
    write_json(tmp_path / "config.json", {"model_type": "mistral"})
    alone = load(tmp_path)
    assert alone.encode("a") == [1, 3 + ord("a")]
    assert alone.eos_token_id == 2
    assert load(write_tokenizer(tmp_path)).encode(STEPS) == file_ids(tmp_path, STEPS)


@pytest.mark.hub
def test_smollm2_keeps_its_digit_rule():
    tokenizer = load(find_folder("HuggingFaceTB/SmolLM2-135M", None, "model.path").path)
    assert tokenizer.encode("Steps:\n\n1. Mix.") == [21831, 42, 1116, 33, 30, 18212, 30]
