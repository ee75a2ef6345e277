"""Turns a conversation into the text of a sample, with the spans that are targets and notices of what was lost.

The text is the chat template's own, apart from the corrections in `docs/data.md#corrections`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from stillhouse.core.data.chat import template_warnings
from stillhouse.core.data.chat.escaping import escaped
from stillhouse.core.data.chat.marks import EXAMPLE_LENGTH, THINK_CLOSE, THINK_OPEN, MarkedChat, PartKind, split_answer
from stillhouse.core.data.chat.spans import LONGEST_TAG, DiffLocator, Span, TrialSuffix, TurnLocator, TurnSpans
from stillhouse.core.data.chat.template import REASONING_FIELDS, ChatTemplate, function_of, without_think_tags
from stillhouse.core.data.rows.messages import MASKED_SPANS, PLAIN_FIELDS, ROLES, parsed_if_json
from stillhouse.core.data.rows.types import SYSTEM_ROLES, Conversation, Message, Notice, RowError, as_flag, text_of


@dataclass
class RenderedChat:
    """A conversation as the text of a sample."""

    text: str
    turns: dict[int, TurnSpans]  # the assistant's turns that are targets, by the index of their message
    notices: list[Notice]
    masked: Sequence[Span] = ()  # the stretches within those turns that their messages leave out of the loss

    @property
    def spans(self) -> list[Span]:
        return [span for place in self.turns.values() for span in place.spans]


def render_chat(conversation: Conversation, template: ChatTemplate) -> RenderedChat:
    """Renders a conversation, finds the spans of its trained turns, and notes what the template left out."""
    if is_formatted(conversation, template):
        return _render_formatted(conversation, template)
    given = conversation
    conversation = _prepared(conversation, template)
    text = template.render(conversation.messages, conversation.tools, variables=conversation.template_variables)
    sample = RenderedChat(text, turns={}, notices=list(template_warnings.unread_settings(conversation, template)))

    marked = MarkedChat(conversation)
    whole = marked.render(template)
    found = set(whole.places)
    # A turn that has text, but of which nothing reached the rendering, is no target.
    with_text = {part.turn for part in marked.parts if part.kind is PartKind.ANSWER}
    untrained = conversation.untrained_turns | (with_text - {marked.parts[number].turn for number in found})
    turns = range(conversation.first_target, len(conversation.messages))
    trained = [turn for turn in turns if conversation.messages[turn]["role"] == "assistant" and turn not in untrained]

    locating = marked
    if whole.text != text:  # the marks change what the template does
        locating = MarkedChat(conversation, marks_preamble=False)
        whole = locating.render(template)
    locator = TurnLocator(template, locating, whole) if whole.text == text else None
    for turn in trained:
        place = None if locator is None else locator.locate(turn)
        if place is None:
            _locate_by_diff(sample, trained, conversation, template)
            break
        sample.turns[turn] = place

    last = len(conversation.messages) - 1
    if last in sample.turns and locator is not None:
        reasoning = {
            number for number, part in enumerate(marked.parts) if part.turn == last and part.kind is PartKind.REASONING
        }
        is_lost = bool(reasoning) and not reasoning & found
        if is_lost or _is_cut_while_thinking(conversation):
            suffix = locator.last_generation_suffix()
            if suffix is not None and _restore_reasoning(sample, suffix, conversation, template):
                found |= reasoning
    sample.notices += template_warnings.lost_parts(marked, found, trained)
    sample.notices += _duplicate_think_warnings(sample, conversation)
    _finish_turns(sample, conversation, template)
    sample.masked = [span for turn in sample.turns for span in _masked_spans(sample, turn, given.messages[turn])]
    return sample


def render_prompt(conversation: Conversation, template: ChatTemplate) -> str:
    """Returns the text after which the assistant's next turn would begin."""
    if is_formatted(conversation, template):
        return _render_formatted(conversation, template).text
    conversation = _prepared(conversation, template)
    variables = conversation.template_variables
    return template.render(conversation.messages, conversation.tools, add_generation_prompt=True, variables=variables)


def is_formatted(conversation: Conversation, template: ChatTemplate) -> bool:
    """Returns whether the prompt is one text that has been through the template, up to where the answer begins."""
    messages = conversation.messages
    if [message["role"] for message in messages[:3]] not in (["user"], ["user", "assistant"]):
        return False
    prompt = messages[0]["content"]
    header = template.answer_header
    return bool(header) and isinstance(prompt, str) and without_think_tags(prompt).endswith(header)


def _render_formatted(conversation: Conversation, template: ChatTemplate) -> RenderedChat:
    """Returns a formatted prompt as it is, and any answer with the template's ending."""
    prompt, *answers = (text_of(_without_own_ends(message, template)) for message in conversation.messages)
    if template.opens_with_bos:
        prompt = template.tokenizer.bos_token + prompt
    notices = list(template_warnings.lost_without_template(conversation))
    if not answers:
        return RenderedChat(prompt, turns={}, notices=notices)
    words = prompt + answers[0]
    marker = "" if conversation.is_cut else template.user_turn_opener or template.end_marker
    place = TurnSpans([Span(len(prompt), len(words + marker))], text_end=len(words))
    is_trained = conversation.first_target <= 1 and 1 not in conversation.untrained_turns
    closing = template.closing if marker == template.end_marker else marker
    return RenderedChat(words + closing, {1: place} if is_trained else {}, notices)


def _prepared(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Returns the conversation without whatever the template would print a second time."""
    for number, message in enumerate(conversation.messages, 1):
        _check_is_read(message, number, template)
    messages = [_printed_once(_without_own_ends(message, template), template) for message in conversation.messages]
    if any(message["tool_calls"] for message in messages) and template.needs_call_ids:
        messages = list(_with_call_ids(messages))
    tools = conversation.tools
    if tools and messages[0]["role"] in SYSTEM_ROLES and _spells_out(text_of(messages[0]), tools):
        tools = None  # as in Hermes' data
    return replace(conversation, messages=messages, tools=_as_json(tools))


def _check_is_read(message: Message, number: int, template: ChatTemplate) -> None:
    """Refuses a role that the template does not know, and a message whose only content is in a field that it skips."""
    role = message["role"]
    if role not in ROLES.values() and not template.knows_role(role):
        raise RowError(f"message {number} has the role {role!r}. Use system, user, assistant or tool")
    fields = [name for name in message.keys() - PLAIN_FIELDS - {"role", "content"} if message[name]]
    is_read = (name in template_warnings.KNOWN_FIELDS or name in template.source() for name in fields)
    if fields and not message["content"] and not any(is_read):
        raise RowError(f"message {number} has no content, and the chat template does not read its {min(fields)}")


def _without_own_ends(message: Message, template: ChatTemplate) -> Message:
    """Removes a BOS before the message's text and an end token after an answer, if the template adds its own."""
    content = message["content"]
    if isinstance(content, str):
        if template.opens_with_bos:
            content = content.removeprefix(template.tokenizer.bos_token)
        if message["role"] == "assistant" and template.end_token:
            for token in (template.tokenizer.eos_token, template.end_token):
                if token and content.rstrip().endswith(token):
                    content = content.rstrip().removesuffix(token)
    return message | {"content": content, "tool_calls": _as_json(message.get("tool_calls"))}


def _printed_once(message: Message, template: ChatTemplate) -> Message:
    """Returns a message whose text may hold its result's tags, its calls or its reasoning, with each in one place."""
    content = message["content"]
    if message["role"] == "tool":
        return message | {"content": _result_as_text(content, template)}
    if message["role"] != "assistant" or not isinstance(content, str):
        return message
    if message["tool_calls"] and "<tool_call>" in content and _spells_out(content, message["tool_calls"]):
        message = message | {"tool_calls": None}
    thought, answer = split_answer(content)
    if not thought:
        return message
    reasoning = thought.removesuffix(THINK_CLOSE).strip().removeprefix(THINK_OPEN).strip()
    fields = [str(message[name]).strip() for name in REASONING_FIELDS if message.get(name)]
    if fields == [reasoning] * len(fields) and (fields or template.doubles_thoughts):
        return message | {"content": answer.lstrip(), "reasoning_content": reasoning}
    return message


def _result_as_text(content: Any, template: ChatTemplate) -> Any:
    """Returns a tool's result, escaped. If it is already in the template's tags, it loses the outer pair."""
    tag = template.result_tag if isinstance(content, str) and content.lstrip().startswith("<") else None
    tagged = tag and re.fullmatch(rf"\s*<{tag}>(.*)</{tag}>\s*", content, re.DOTALL)
    if not tagged:
        return escaped(content, template)
    pieces = re.split(rf"(</{tag}>\s*<{tag}>)", tagged[1].strip())  # several results, with the tags between them
    pieces[::2] = escaped(pieces[::2], template)
    return "".join(pieces)


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """Gives an id to each call that has none, and ties the results to the calls in their order."""
    numbers = count(1)
    unanswered: list[str] = []
    for message in messages:
        if message["tool_calls"] and all(isinstance(call, dict) for call in message["tool_calls"]):
            calls = [{"id": f"call{next(numbers):05}"} | call for call in message["tool_calls"]]
            unanswered = [call["id"] for call in calls]
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            yield {"tool_call_id": unanswered.pop(0)} | message
        else:
            yield message


def _spells_out(text: str, entries: list[Any]) -> bool:
    """Returns whether the text has each of these tools or calls as JSON, or as Python prints it."""
    names = [str(function_of(entry).get("name")) for entry in entries]
    return all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text) for name in names)


def _masked_spans(sample: RenderedChat, turn: int, message: Message) -> Iterator[Span]:
    """Yields the stretches of a turn that its `train_detail` leaves out. Both of an entry's offsets are inclusive."""
    details = parsed_if_json(message.get(MASKED_SPANS))
    if not details:
        return
    text = text_of(message)
    (first, *_), _ = sample.turns[turn]
    found = sample.text.rfind(text.strip(), first.start, first.end)
    if found < 0:
        raise RowError(f"the chat template rewrites message {turn + 1}, so a part of it cannot be left out of the loss")
    start = found - (len(text) - len(text.lstrip()))
    try:
        for entry in details:
            if as_flag(entry["train"]) is False:
                end = min(start + entry["end_offset"] + 1, found + len(text.strip()))
                yield Span(start + entry["begin_offset"], end)
    except (TypeError, KeyError):
        raise RowError(f"{MASKED_SPANS} must be a list of objects with begin_offset, end_offset and train") from None


def _as_json(value: Any) -> Any:
    """Turns a table's dates and decimals into text, since `tojson` cannot print them."""
    return value and json.loads(json.dumps(value, default=str))


def _locate_by_diff(
    sample: RenderedChat, trained: list[int], conversation: Conversation, template: ChatTemplate
) -> None:
    """Locates the turns without marks. That takes time with the square of their number."""
    locator = DiffLocator(template, conversation, sample.text)
    for turn in trained:
        span = locator.locate(turn)
        words = sample.text[span.start : span.end].removesuffix(template.end_marker)
        sample.turns[turn] = TurnSpans([span], text_end=span.start + len(words))
    if any(message["role"] == "tool" for message in conversation.messages):
        sample.notices.append(template_warnings.UNSURE_TARGETS)


def _is_cut_while_thinking(conversation: Conversation) -> bool:
    text = text_of(conversation.messages[-1])
    return conversation.is_cut and text.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in text


def _restore_reasoning(
    sample: RenderedChat, suffix: TrialSuffix, conversation: Conversation, template: ChatTemplate
) -> bool:
    """Puts the last turn's reasoning after the generation prompt, if a model would write it there in think tags."""
    last = len(conversation.messages) - 1
    message = conversation.messages[last]
    place = sample.turns[last]
    prompt_opens_thought = suffix.text.rstrip().endswith(THINK_OPEN)
    prompt_forbids_thought = suffix.text.rstrip().endswith(THINK_CLOSE)
    knows_tags = prompt_opens_thought or THINK_CLOSE in template.source(conversation.tools)
    if prompt_forbids_thought or not knows_tags or len(place.spans) != 1:
        return False

    (span,) = place.spans
    rest = sample.text[span.start :]
    if _is_cut_while_thinking(conversation):  # templates take that for an answer, and put an empty thought before it
        thought = text_of(message).lstrip()
        rest = ""
    else:
        thought = _thought_of(message)
        empty_thought, tag, after = rest.partition(THINK_CLOSE)
        if tag and empty_thought.strip() in ("", THINK_OPEN):
            rest = after
        rest = rest.lstrip()
        if conversation.is_cut and not text_of(message).strip():  # the reasoning's field is all that was written
            thought = thought.rpartition(THINK_CLOSE)[0].rstrip()
            rest = ""
    if prompt_opens_thought:
        thought = thought.removeprefix(THINK_OPEN)
        if suffix.text[-1].isspace():
            thought = thought.lstrip()

    prompt = sample.text[: suffix.place] + suffix.text
    text = prompt + thought + rest
    if rest or not sample.text.startswith(text):
        sample.notices.append(template_warnings.RESTORED_REASONING._replace(example=thought[:EXAMPLE_LENGTH].strip()))
    shift = len(text) - len(sample.text)
    thought_end = len(prompt) + len(thought)
    text_end = max(thought_end, place.text_end + shift) if rest else thought_end
    sample.text = text
    sample.turns[last] = TurnSpans([Span(len(prompt), max(thought_end, span.end + shift))], text_end)
    return True


def _thought_of(message: Message) -> str:
    """Returns a turn's reasoning as the model writes it, with the space that parts it from the answer."""
    for name in REASONING_FIELDS:
        if isinstance(message.get(name), str) and message[name].strip():
            return f"{THINK_OPEN}\n{message[name].strip()}\n{THINK_CLOSE}\n\n"
    thought, answer = split_answer(text_of(message))
    space = answer[: len(answer) - len(answer.lstrip())]
    if THINK_OPEN not in thought:  # it was sampled after a prompt that held the tag
        thought = f"{THINK_OPEN}\n{thought.lstrip()}"
    return thought.lstrip() + space


def _duplicate_think_warnings(sample: RenderedChat, conversation: Conversation) -> Iterator[Notice]:
    """Yields a notice for each turn whose think tags the template takes for text, and adds its own to."""
    for turn, place in sample.turns.items():
        text = text_of(conversation.messages[turn])
        if THINK_CLOSE in text:
            start = max(0, place.spans[0].start - len(f"{THINK_CLOSE}\n\n"))
            if sample.text.count(THINK_CLOSE, start, place.spans[0].end) > text.count(THINK_CLOSE):
                yield template_warnings.DUPLICATE_THINK._replace(example=text[:EXAMPLE_LENGTH])


def _finish_turns(sample: RenderedChat, conversation: Conversation, template: ChatTemplate) -> None:
    """Makes each turn end on a stop token, and a truncated one on none."""
    messages = conversation.messages
    last = len(messages) - 1
    last_answer = max((turn for turn, message in enumerate(messages) if message["role"] == "assistant"), default=None)
    starts = {span.start for span in sample.spans if span.end > span.start}
    for turn, place in sample.turns.items():
        span = place.spans[0]
        has_calls = bool(messages[turn].get("tool_calls"))
        opener = template.tool_turn_opener if has_calls else template.user_turn_opener
        if conversation.is_cut and turn == last_answer:
            end = place.text_end
            if has_calls:  # their arguments follow the last mark
                end = span.end - len(_closing_token(sample.text, span, template))
            sample.turns[turn] = place._replace(spans=[Span(span.start, end)])
            if turn == last:  # so that `data.train_on=all` cannot train the end marker either
                sample.text = sample.text[:end]
        elif turn == last and opener:
            sample.text = sample.text[: span.end] + opener
            sample.turns[turn] = place._replace(spans=[Span(span.start, len(sample.text))])
            sample.notices.append(template_warnings.ADDED_STOP._replace(example=opener.strip()))
        # A span needs no stop token if the next one continues it: Gemma 4 joins an assistant's turns.
        elif not all(span.end in starts or _closing_token(sample.text, span, template) for span in place.spans):
            sample.notices.append(template_warnings.NO_STOP._replace(example=text_of(messages[turn])[:EXAMPLE_LENGTH]))


def _closing_token(text: str, span: Span, template: ChatTemplate) -> str:
    """Returns the special token that a span ends with. It is empty if it ends otherwise."""
    tokens = template.special_token.finditer(text, max(span.start, span.end - LONGEST_TAG), span.end)
    return next((token[0] for token in tokens if token.end() == span.end), "")
