"""The built-in rewards, on the ways in which models write their answers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stillhouse.core.config.schema import DataConfig, RewardConfig
from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import choose_format
from stillhouse.core.inference.rollout_engine import Completion, Sampling
from stillhouse.core.rewards import builtin as checks
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.rewards.functions import load_rewards
from stillhouse.kernels.decode.draw_torch import SamplingParams

EQUAL = [
    ("1/2", "0.5"), ("2/4", r"\frac{1}{2}"), (r"\dfrac12", ".5"), (r"-\frac{1}{2}", "-0.5"), (r"\frac{-1}{2}", "-1/2"),
    (r"2\frac{1}{2}", "2.5"), ("2 1/2 cups", "5/2"), ("2½", "2.5"), ("1{,}000", "1000"), (r"10,\!000", "10000"),
    (r"1\,000", "1,000"), ("1 000", "1000"), ("1,20,000", "120000"), ("\u22125", "-5"), (r"-\$5", "-5"), ("$-5$", "-5"),
    ("+5", "5"), ("x=-5", "-5"), ("50%", "0.5"), (r"50\%", "50"), ("50 percent", "50%"), ("1.5 million", "1500000"),
    ("1e3", "1000"), (r"1.5 \times 10^{-3}", "0.0015"), ("2^3", "8"), ("12 cm^2", "12"), ("5 kg of CO2", "5"),
    (r"\boxed{7}, after 3 steps", "7"), (r"\boxed{\frac{3}{4}}", "0.75"), (r"\boxed{12 \text{ cm}^2}", "12"),
    (r"\boxed{x = 4}", "4"), (r"\boxed{90^\circ}", "90"), ("7", r"So $\boxed{7}$ of the 9"), ("It is **-3**.", "-3"),
    (r"\boxed{2\sqrt{3}}", r"2\sqrt3"), (r"\boxed{(1, 2)}", "(1,2)"), (r"It is $3\pi$.", r"3\pi"), ("at 3:30", "3:30"),
    ("#### Step 1\nSo it is 7", "7"), ("#### 1\n" r"\boxed{7}", "7"), ("<think>3</think>7", "<think>4</think>7"),
    ("<answer>7</answer> of 9", "7"), ("答案是42", "42"), ("0.00001", 1e-05), ("0", 0), (r"\boxed{7}", "3 + 4 = 7"),
    (r"\boxed{5 million}", "5,000,000"), ("2 hundred thousand", "200000"), (r"\boxed{5 m}", "5"),
]  # fmt: skip
UNEQUAL = [
    ("1/2", "3/2"), ("1/2", "2"), (r"\frac{1}{2}", r"\frac{3}{2}"), ("1{,}000", "2{,}000"), ("1{,}000", "0"),
    ("1 000", "2 000"), ("\u22125", "5"), (r"-\frac{1}{2}", "0.5"), ("50%", "0.5%"), ("1e3", "3"), ("2^3", "3"),
    (r"\boxed{6}, not 7", "7"), (r"\sqrt{2}", "2"), (r"3\pi", "3"), (r"\boxed{x + 1}", "1"), ("3:30", "4:30"),
    (r"\frac{\sqrt{3}}{2}", r"\frac{\sqrt{5}}{2}"), (r"\boxed{(1, 2)}", "(3, 2)"), ("1/0", "0"), ("1e999999999", "1"),
    ("<think>7", "7"), ("<think>7</think>No idea", "7"), ("1/2/2020", "3/2/2020"), ("2 1/2", "1/2"),
    (r"\boxed{5 million}", "5"), ("5", r"\boxed{5 \text{ thousand}}"), ("3 dozen", "3"), (r"\boxed{2 + x}", "2"),
    (r"\boxed{2x}", "2"), (r"\boxed{5k}", "5"), (r"\boxed{5!}", "5"), (r"\boxed{x < 5}", "5"),
]  # fmt: skip


def test_final_number():
    assert [pair for pair in EQUAL if checks.final_number(*pair) != 1] == []
    assert [pair for pair in UNEQUAL if checks.final_number(*pair) != 0] == []


@given(st.fractions(-(10**7), 10**7, max_denominator=999), st.sampled_from(["{}/{}", r"\boxed{{\frac{{{}}}{{{}}}}}"]))
def test_a_fraction_equals_only_itself(value, form):
    text = "So " + form.format(3 * value.numerator, 3 * value.denominator)
    assert checks.final_number(text, str(value)) == 1
    assert checks.final_number(text, str(value + 1)) == 0


@given(st.lists(st.sampled_from([*"0123-+/^.,: {}%e", r"\frac", r"\boxed{", "####", "½", "٣", '{"'])).map("".join))
def test_no_text_makes_a_reward_fail(text):
    for check in (checks.final_number, checks.exact_match, checks.multiple_choice):
        assert check(text, text) in (1, None)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (r"So \boxed{\text{C}}", "C"),
        ("<think>The answer is A?</think>B", "B"),
        ("Answer: I think the answer is option (D)", "D"),
        ("<answer>E</answer>", "E"),
    ],
)
def test_chosen_letter(text, letter):
    assert checks.chosen_letter(text) == letter


def test_exact_match_compares_a_tool_call_and_no_empty_reference():
    def call(port, **layout):
        return f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': {'port': port}}, **layout)}\n</tool_call>"

    assert checks.exact_match(call("Oban", indent=1, sort_keys=True), call("Oban")) == 1
    assert [checks.exact_match(text, call("Oban")) for text in (call("Wick"), "", call("Oban") * 2)] == [0, 0, 0]
    assert checks.exact_match("", " ") is None


@pytest.mark.parametrize("is_special", [False, True])
def test_tags_that_the_prompt_opens_or_decoding_strips(is_special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.add_tokens(checks.TAGS, special_tokens=is_special)
    sampling = Sampling(SamplingParams(), stop_ids=frozenset([tokenizer.eos_token_id]))
    generator = CompletionGenerator(choose_format(tokenizer, None, DataConfig()), sampling, 99, 999)
    names = ["countdown_format", "countdown_correct", "exact_match"]
    rewards = load_rewards([RewardConfig(name) for name in names], "rollout.rewards")

    def scores(prompt, text):
        reference = tokenizer.encode("<think>so</think><answer>2+3</answer>")
        asked = Prompt(tokenizer.encode(prompt), None, reference, {"nums": [2, 3], "target": 5})
        answer = generator.answer(asked, Completion(tokenizer.encode(text + "<end>")))
        assert answer.text == tokenizer.decode(answer.ids, skip_special_tokens=True)  # a user's function gets TRL's
        return [reward.score([answer], 0)[0] for reward in rewards]

    rest = "hm</think>\n<answer>2+3</answer>"
    assert scores("Go.", "<think>" + rest) == scores("Go.<think>\n", rest) == [1, 1, 1]
    assert scores("Use <think></think>.", rest) == scores("Go.<think>", "<think>" + rest) == [0, 1, 1]
