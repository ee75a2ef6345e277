"""The rows of a draw. Its steps differ in all that could leave something behind for the next one.

| A step of | Has |
|---|---|
| mixed, long | rows of unequal length, and so unequal numbers of micro-batches |
| two tokens | the same short row throughout, so that some experts get no token |
| one row with targets | ranks and micro-batches without targets |
| no targets | no update |
| images, one image | the vision encoder's only gradients, on all ranks or on one |
| one row | ranks without samples. Only the last step can be short |

Most rows begin as an earlier row of their step does, or are that row again, so that the packs are trees.
"""

import itertools
import random

import PIL.Image

from tests.support.draws import teacher_of_row

LENGTHS = {"long": (15, 24), "two tokens": (2, 2)}
USUAL_LENGTHS = (3, 14)


def _ids(rng, kind, has_targets):
    if kind == "two tokens":
        return {"input_ids": [5, 6], "labels": [-100, 6]}
    ids = [rng.randrange(60) for _ in range(rng.randint(*LENGTHS.get(kind, USUAL_LENGTHS)))]
    prompt = rng.randint(1, len(ids) - 1) if has_targets else len(ids)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def _text(rng, kind):
    length = rng.randint(*LENGTHS.get(kind, USUAL_LENGTHS)) // 2
    return "".join(rng.choices("abcdefgh", k=length))


def _pair(rng, kind):
    return {"prompt": _text(rng, kind), "chosen": _text(rng, kind) + "y", "rejected": _text(rng, kind) + "n"}


def _image(rng, folder):
    size = (rng.randint(4, 14), rng.randint(4, 14))
    path = folder / f"{rng.getrandbits(48):x}.png"
    PIL.Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).save(path)
    return path.name


def _chat(rng, images, folder, is_pair):
    question = [{"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": "?"}]}]
    answer = [{"role": "assistant", "content": _text(rng, "mixed")}]
    row = {"images": [_image(rng, folder) for _ in range(images)]}
    if is_pair:
        return row | {"prompt": question, "chosen": answer, "rejected": [{"role": "assistant", "content": "no"}]}
    return row | {"messages": question + answer}


def _row(rng, kind, is_first, folder, is_pair):
    if kind == "images":
        return _chat(rng, rng.randint(1, 2), folder, is_pair)
    if kind == "one image":
        return _chat(rng, int(is_first), folder, is_pair)
    if is_pair:
        return _pair(rng, kind)
    has_targets = is_first if kind == "one row with targets" else kind != "no targets"
    return _ids(rng, kind, has_targets)


def _sharing(rng, row, earlier):
    """The row, with a beginning from one of the `earlier` rows of its step."""
    if not earlier or rng.random() < 0.25:
        return row
    other = {key: value for key, value in rng.choice(earlier).items() if key in row}
    if "input_ids" in row:  # its length and its targets' places stay
        shared = rng.randint(1, min(len(row["input_ids"]), len(other["input_ids"])))
        ids = other["input_ids"][:shared] + row["input_ids"][shared:]
        labels = [label if label == -100 else token for token, label in zip(ids, row["labels"], strict=True)]
        return {"input_ids": ids, "labels": labels}
    if "images" not in row:
        return row | {"prompt": other["prompt"] + row["prompt"][: rng.randint(0, 2)]}
    if len(other["images"]) != len(row["images"]):
        return row
    shared = rng.randint(0, len(row["images"]))
    return row | {"images": other["images"][:shared] + row["images"][shared:]}


def _numbered(draw, row, number):
    route = {"teacher": teacher_of_row(number)} if draw.teacher_kind == "several" else {}
    return row | {"number": number} | route


def write_data(draw, bench):
    """The `data` keys. Rows are read in order, and each has its `number` in that order."""
    rng = random.Random(draw.seed)
    is_pair = draw.objective == "dpo"
    rows = []
    sharing_rng = random.Random(f"{draw.seed} sharing")
    for kind in draw.steps:
        first = len(rows)
        for index in range(1 if kind == "one row" else draw.rows_per_step):
            row = _sharing(sharing_rng, _row(rng, kind, index == 0, bench.folder, is_pair), rows[first:])
            rows.append(_numbered(draw, row, len(rows)))
    # A file holds rows of one form.
    files = [bench.file(list(alike)) for _, alike in itertools.groupby(rows, lambda row: "images" in row)]
    settings = {"data.train": files}
    if draw.has_val:
        kind = "one image" if "images" in draw.steps else "mixed"
        held_out = [_numbered(draw, _row(rng, kind, index == 0, bench.folder, is_pair), -1) for index in range(3)]
        settings["data.val"] = bench.file(held_out)
    return settings
