"""Tools, environments and models for episodes: a script in a model's place, and a random model that makes calls."""

import json
import random

from stillhouse.core.config.loading import make_config
from stillhouse.core.config.trees import as_plain_data
from stillhouse.core.data.rows.types import Conversation
from stillhouse.core.data.tokens.encoding import encode_prompt
from stillhouse.core.episodes.episode import rollouts_of
from stillhouse.core.episodes.runner import EpisodeRunner
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.episodes.transcript import TurnLimits
from stillhouse.core.inference.rollout_engine import Completion, Sampling
from stillhouse.parallel.mesh import Mesh
from tests.support.chats import make_format
from tests.support.tiny import make_model

SPECIALS = ["<|start|>", "<|end|>"]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content and KEEPS %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
KEEPING = TEMPLATE.replace("KEEPS", "true")
FORGETTING = TEMPLATE.replace("KEEPS", "loop.last")  # it drops the reasoning of earlier turns


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


class Game:
    """Replies twice, and rewards by all that it has seen."""

    def reset(self, number, **row):
        self.total = number
        self.replies = 0
        return f" ({random.Random(number).randrange(99)})"

    def push(self, amount: int) -> str:
        """Adds to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return f"now {self.total}"

    def reply(self, messages):
        self.replies += 1
        self.total += len(messages[-1]["content"]) % 5
        return [{"role": "user", "content": f"more {self.replies}"}] if self.replies < 3 else None

    def get_reward(self):
        return self.total % 7


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class ScriptedEngine:
    """Writes `turns` in each episode, each a text, ids or a function of the prompt.

    A turn that ends on no special token was cut.
    """

    mesh = Mesh()

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.requests = tokenizer, turns, []

    def local_prompts(self, count):
        return range(count)

    def play(self, first_turns, next_turn, longest, settings):
        self.stop_ids = settings.stop_ids
        for index, request in enumerate(first_turns):
            for turn in self.turns:
                self.requests.append(request)
                turn = turn(self.tokenizer.decode(request.prompt)) if callable(turn) else turn
                ids = turn if isinstance(turn, list) else self.tokenizer.encode(turn, add_special_tokens=False)
                ids = ids[: request.max_new_tokens]
                is_cut = ids[-1] not in self.tokenizer.added_tokens_decoder
                request = next_turn(index, Completion(ids, [-1.0] * len(ids), is_cut)).result()
                if request is None:
                    break
            assert request is None, "the episode outlasts its script"
        return 0


def toolbox_of(**rollout):
    settings = as_plain_data({f"rollout.{key}": value for key, value in rollout.items()})
    return Toolbox.load(make_config({"model.path": "none"} | settings).rollout)


class Played:
    """One scripted episode: its outcome, its samples, and the requests that the model got."""

    def __init__(self, turns, text_format=None, opening=None, row=None, limits=(2000, 20_000), **rollout):
        self.format = text_format or make_format(KEEPING, SPECIALS)
        self.toolbox = toolbox_of(**rollout)
        self.chat = Conversation(opening or [{"role": "user", "content": "Go"}], self.toolbox.schemas or None)
        self.prompt = encode_prompt(self.chat, self.format)
        vars(self.prompt).update(chat=self.chat, columns=row or {})
        self.engine = ScriptedEngine(self.format.tokenizer, turns)
        runner = EpisodeRunner(self.toolbox)
        played = runner.play(self.engine, [self.prompt], [[(0,)]], self.format, Sampling(), TurnLimits(*limits))
        ((self.episode,),) = played.completions
        self.outcome = self.episode.outcome
        self.results = [each["content"] for each in self.outcome.completion if each["role"] != "assistant"]

    def samples(self, row=None):
        return rollouts_of(self.prompt.ids, self.episode, (), row, temperature=1.0)

    def decode(self, ids):
        return self.format.tokenizer.decode(ids)


# Each is one token, so a random model writes calls of every kind, thinks, and soon stops.
PHRASES = [
    *(written("add", a=number, b=2) for number in range(25)),
    *(written("push", amount=number) for number in range(25)),
    *(f"<tool_call>{number}</tool_call>" for number in range(4)),
    *(f"<think>{number}</think>" for number in range(30)),
]
STOPS = [f"<|stop{number}|>" for number in range(90)]
EPISODES = {"rollout.mode": "colocated", "rollout.tools": [f"{__name__}:add"], "rollout.max_turns": 4}
EPISODES |= {"rollout.environment": f"{__name__}:Game", "rollout.max_new_tokens": 16, "model.max_seq_len": 700}
EPISODES |= {"rollout.samples_per_prompt": 3, "train.batch_size": 6, "train.steps": 1, "rollout.log_episodes": 99}
EPISODES |= {"train.micro_batch_tokens": 300}
ROWS = [{"prompt": f"Play {number}", "number": number} for number in range(6)]


def agent_model(zoo, family="llama", seed=0, template=KEEPING, phrases=PHRASES):
    folder = zoo.folder / f"agent-{family}-{seed}-{len(template)}-{len(phrases)}"
    if not folder.exists():
        tokenizer = make_format(template, [*SPECIALS, *STOPS]).tokenizer
        tokenizer.add_tokens(phrases)
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
        model = make_model(family, seed, **sizes, eos_token_id=tokenizer.eos_token_id)
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(STOPS)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def logged_episodes(run):
    return [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]
