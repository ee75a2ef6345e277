"""Warns of what a chat template leaves out of a conversation, and of the corrections that are made to its text."""

from collections.abc import Collection, Iterator

from stillhouse.core.data.chat.marks import EXAMPLE_LENGTH, MarkedChat, PartKind
from stillhouse.core.data.chat.template import DATE_VARIABLE, REASONING_FIELDS, ChatTemplate
from stillhouse.core.data.rows.messages import MASKED_SPANS
from stillhouse.core.data.rows.types import Conversation, Notice, text_of

OTHER_TEMPLATE = "set data.chat_template to a template that prints"
LOST = {
    PartKind.SYSTEM: Notice(
        "have a system prompt that the chat template leaves out",
        f"Move it into the first user turn, or {OTHER_TEMPLATE} it.",
    ),
    PartKind.QUESTION: Notice(
        "have a user's turn that the chat template leaves out",
        f"Give each exchange a row of its own, or {OTHER_TEMPLATE} every turn.",
    ),
    PartKind.ANSWER: Notice(
        "have an assistant's text that the chat template leaves out",
        f"Some drop the text beside a tool call: give it a turn of its own, or {OTHER_TEMPLATE} it.",
    ),
    PartKind.REASONING: Notice(
        "have reasoning that the chat template leaves out",
        "Turn thinking on in data.chat_template_kwargs if the template has such a switch; or write the reasoning into "
        f"the turn's content; or {OTHER_TEMPLATE} it.",
    ),
    PartKind.CALL: Notice(
        "have tool calls that the chat template leaves out",
        f"Write them into the turn's content, one call a turn, or {OTHER_TEMPLATE} them.",
    ),
    PartKind.RESULT: Notice(
        "have a tool's result that the chat template leaves out",
        f"Give it as a user's turn, or {OTHER_TEMPLATE} it.",
    ),
    PartKind.TOOL: Notice(
        "have tools that the chat template leaves out",
        f"Describe them in the system prompt, or {OTHER_TEMPLATE} them.",
    ),
}
# Elsewhere such a chat becomes a sample for each turn.
LOST_EARLIER_REASONING = Notice(
    "have reasoning before their last turn that the chat template leaves out, and must stay one sample",
    "That is so of a pair's sides, of prompts, and under data.train_on=all or data.cut. "
    "To train on it there, give each of those turns a row that ends with it.",
)
RESTORED_REASONING = Notice(
    "have reasoning in their last answer that the chat template leaves out, and that is put back and trained",
    "The model writes it after the generation prompt. To train without it, remove it from the rows.",
)
DUPLICATE_THINK = Notice(
    "have reasoning in an answer's text, which the chat template prints after an empty thought of its own",
    "Move it into the turn's reasoning_content, and turn thinking on if the template has such a switch.",
)
GIVEN_AS_PARTS = Notice(
    "have plain text, which the chat template would leave out, so it is given to the template as a list of parts",
    "Whatever serves the model must do the same.",
)
ADDED_STOP = Notice(
    "end on an answer that the chat template gives no stop token, so the token that opens the next turn is added",
    "Make sure that whatever serves the model stops at that token.",
)
NO_STOP = Notice(
    "have an answer that the chat template ends with no stop token, so the model cannot learn to stop",
    "Set data.chat_template to a template that ends each answer with a special token, such as eos_token.",
)
UNSURE_TARGETS = Notice(
    "have tool turns under a chat template that examines their text, so their targets are less certain",
    "Check them with stillhouse inspect.",
)
DEVELOPER_AS_SYSTEM = Notice(
    "have a developer's turn that the chat template does not know, so it is given as a system prompt",
    "Give it the role system.",
)
END_TOKEN_IN_TEXT = Notice(
    "have the chat template's end-of-turn token inside a message, where it ends the turn early",
    "Remove it. If the text is already formatted as a chat, set data.chat_template=none.",
)
UNREAD_FIELD = Notice(
    "have a message with a field that the chat template never reads",
    "If it matters, write it into the message's content.",
)
UNREAD_VARIABLE = Notice(
    "have chat_template_kwargs that have no effect on the chat template",
    "Check their names against the template.",
)
NO_TEMPLATE = Notice(
    "have tools, tool calls, reasoning or chat_template_kwargs, which are left out because no chat template is applied",
    "Set data.chat_template to a template that prints them.",
)

# Their loss is found by marks, or they only tie a result to its call.
KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "id", "type", MASKED_SPANS, *REASONING_FIELDS}
# Each rendering sets these itself.
FIXED_VARIABLES = {"messages", "tools", "add_generation_prompt"}


def lost_parts(marked: MarkedChat, found: Collection[int], trained: Collection[int]) -> Iterator[Notice]:
    """Yields a notice for each part whose number is not among those `found` in the rendering.

    Earlier reasoning is missed only in the `trained` turns. In the others, the model would not have seen it either.
    """
    for number, part in enumerate(marked.parts):
        is_earlier_reasoning = part.kind is PartKind.REASONING and part.turn < len(marked.messages) - 1
        if number not in found and (part.turn in trained or not is_earlier_reasoning):
            notice = LOST_EARLIER_REASONING if is_earlier_reasoning else LOST[part.kind]
            yield notice._replace(example=part.example)


def unread_settings(conversation: Conversation, template: ChatTemplate) -> Iterator[Notice]:
    """Yields notices about the roles, fields and variables that the template does not know."""
    source = template.source(conversation.tools)
    for name in conversation.template_variables:
        if name in FIXED_VARIABLES or (name not in source and name != DATE_VARIABLE):
            yield UNREAD_VARIABLE._replace(example=name)
    for message in conversation.messages:
        text = text_of(message)
        if template.wants_parts and isinstance(message["content"], str):
            yield GIVEN_AS_PARTS._replace(example=text[:EXAMPLE_LENGTH])
        if message["role"] == "developer" and not template.knows_developer:
            yield DEVELOPER_AS_SYSTEM._replace(example=text[:EXAMPLE_LENGTH])
        if template.end_token and template.end_token in text:
            yield END_TOKEN_IN_TEXT._replace(example=text[:EXAMPLE_LENGTH])
        for name in sorted(message.keys() - KNOWN_FIELDS):
            names_its_call = name == "name" and message["role"] == "tool"
            has_content = isinstance(message[name], str | list | dict) and message[name]
            if has_content and not names_its_call and name not in source:
                yield UNREAD_FIELD._replace(example=name)


def lost_without_template(conversation: Conversation) -> tuple[Notice, ...]:
    fields = ("tool_calls", *REASONING_FIELDS)
    lost = [name for message in conversation.messages for name in fields if message.get(name)]
    if conversation.tools:
        lost.append("tools")
    lost += conversation.template_variables
    return (NO_TEMPLATE._replace(example=lost[0]),) if lost else ()
