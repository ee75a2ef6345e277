"""One row gives one sample, whichever library saved it and whichever fields it uses."""

import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.rows import FULL_TEMPLATE, assistant, user

NAN = float("nan")


def call(name, arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def tool(name, fields=(), **properties):
    properties = {key: {"type": kind} for key, kind in properties.items()}
    return {"type": "function", "function": {"name": name, **dict(fields), "parameters": {"properties": properties}}}


TIDE = tool("tide", port="string")
RESULT = {"role": "tool", "content": "low"}
CHAT = {"messages": [user("when?"), call("tide", {"port": "oban"}), RESULT, assistant("now")], "tools": [TIDE]}
OTHER_CHAT = {
    "messages": [user("wait"), call("sleep", {"minutes": 5})],
    "tools": [tool("sleep", {"description": "rest"}, minutes="integer")],
}
CALL_TEXT = '{"name": "tide", "arguments": {"port": "oban"}}'


def ids_of_transformers(rows, chat):
    return rows.tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"], return_dict=False)


def ids_of(rows, source, **options):
    dataset = rows.load(source, **options)["train"]
    return [dataset.ids(index).tolist() for index in range(len(dataset))]


@pytest.mark.parametrize(
    "turn",
    [
        call("tide", '{"port":"oban"}'),
        {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": '{"port": "oban"}'}},
        {
            "role": "assistant",
            "content": NAN,
            "tool_calls": [{"id": None, "function": json.loads(CALL_TEXT)}],
            "refusal": None,
        },
        {"role": "assistant", "tool_calls": f'[{{"function": {CALL_TEXT}}}]'},
        {"from": "function_call", "value": CALL_TEXT},
        {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": '{"port": "oban"}'})},
    ],
)
def test_each_way_to_write_a_tool_call(rows, turn):
    row = CHAT | {"messages": [user("when?"), turn, RESULT, assistant("now")]}
    assert ids_of(rows, [row]) == [ids_of_transformers(rows, CHAT)]
    assert not rows.warnings


def test_each_way_to_list_tools(rows):
    bare = [TIDE["function"]]
    given = [
        {"conversations": CHAT["messages"], "tools": json.dumps(bare)},
        {"messages": CHAT["messages"], "functions": bare},
    ]
    assert ids_of(rows, given) == [ids_of_transformers(rows, CHAT)] * 2


def test_a_bare_call_stays_bare(rows):
    template = rows.write("chat.jinja", FULL_TEMPLATE.replace("call.function", "call"))
    row = {"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "arguments": '{"b":1}'}])]}
    assert rows.texts([row], {"chat_template": str(template)}) == ['|u:a$|a:«f{"b": 1}$»']


def test_arguments_that_are_not_json_are_named(rows):
    rows.load([{"messages": [user("a"), call("f", "{port: oban")]}])
    assert "1 rows have a tool call whose arguments are not a JSON object" in rows.warning


def loaded_by_datasets(path):
    return datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "cache"))


WRITERS = {
    "pandas.parquet": lambda given, _, path: pandas.DataFrame(given).to_parquet(path),
    "pandas.feather": lambda given, _, path: pandas.DataFrame(given).to_feather(path),
    "pandas.jsonl": lambda given, _, path: pandas.DataFrame(given).to_json(path, orient="records", lines=True),
    "structs.parquet": lambda given, _, path: datasets.Dataset.from_list(given).to_parquet(path),
    "structs.jsonl": lambda given, _, path: datasets.Dataset.from_list(given).to_json(path),
    "structs": lambda given, _, path: datasets.Dataset.from_list(given).save_to_disk(path, num_shards=2),
    "loaded.parquet": lambda _, lines, path: loaded_by_datasets(lines).to_parquet(path),
    "loaded": lambda _, lines, path: loaded_by_datasets(lines).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables_give_the_ids_of_json_lines(rows, name):
    given = [CHAT, OTHER_CHAT]
    WRITERS[name](given, rows.write("rows.jsonl", given), rows.folder / name)
    assert ids_of(rows, rows.folder / name) == [ids_of_transformers(rows, chat) for chat in given]
    assert not rows.warnings


def test_a_hub_dataset_gives_them_too(rows, monkeypatch):
    table = datasets.Dataset.from_list([OTHER_CHAT, CHAT, OTHER_CHAT]).select([1, 0])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    assert ids_of(rows, "org/name") == [ids_of_transformers(rows, chat) for chat in (CHAT, OTHER_CHAT)]


def test_a_null_that_was_written_stays(rows):
    chat = CHAT | {"messages": [user("a"), call("tide", {"z": None, "a": 1.0})]}
    as_text = chat | {"messages": [user("a"), call("tide", '{"z": null, "a": 1.0}')]}
    pandas.DataFrame([as_text]).to_parquet(rows.folder / "a.parquet")
    assert ids_of(rows, [chat]) == ids_of(rows, rows.folder / "a.parquet") == [ids_of_transformers(rows, chat)]


def test_what_a_table_cannot_keep_is_named(rows):
    calls = [{"a": 2.5, "b": "x"}, {"b": "y", "a": 1}, {"c": 3}]
    pandas.DataFrame({"messages": [user("q"), call("f", given)]} for given in calls).to_parquet(
        rows.folder / "a.parquet"
    )
    assert rows.texts(rows.folder / "a.parquet")[1] == '|u:q$|a:«f{"a": 1, "b": "y"}$»'
    assert "2 rows have tools or tool calls whose arguments share one column type" in rows.warning


def test_a_map_is_an_object(rows):
    variables = pyarrow.array([[("mood", "calm")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    table = pyarrow.table({"prompt": ["a"], "completion": ["b"], "chat_template_kwargs": variables})
    pyarrow.parquet.write_table(table, rows.folder / "a.parquet")
    assert rows.texts(rows.folder / "a.parquet") == ["calm|u:a$|a:«b$»"]


def test_nan_is_a_missing_value(rows):
    row = {"instruction": "hi", "input": NAN, "output": "x", "system": NAN}
    assert rows.texts([row, row | {"output": NAN}]) == ["|u:hi$|a:«x$»"]
    assert "1 rows were left out for an empty or faulty value" in rows.warning
    template = {"prompt_template": "{{ instruction }}{% if input %}+{{ input }}{% endif %}", "response_key": "output"}
    assert rows.texts([row | {"images": NAN}, row | {"input": "yo"}], template) == ["|u:hi$|a:«x$»", "|u:hi+yo$|a:«x$»"]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("b", reasoning_content="so"),
        assistant("b", reasoning="so"),
        assistant("b", thinking="so"),
        assistant([{"type": "thinking", "thinking": "so"}, {"type": "output_text", "text": "b"}]),
    ],
)
@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_any_name(rows, answer, field):
    template = rows.write("chat.jinja", FULL_TEMPLATE.replace("reasoning_content", field))
    row = {"messages": [user([{"type": "input_text", "text": "a"}]), answer]}
    assert rows.texts([row], {"chat_template": str(template)}) == ["|u:a$|a:«[so]b$»"]
