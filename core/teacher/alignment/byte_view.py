"""The view of a teacher with another tokenizer: it reads the bytes of the student's answers in its own chat format."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from stillhouse.core.data.chat.marks import THINK_CLOSE, THINK_OPEN
from stillhouse.core.data.rows.types import NO_TARGET, AnswerSpan, Conversation, RowError
from stillhouse.core.data.tokens.encoding import encode_history, encode_row
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.teacher.alignment.mapping import (
    MIN_TAIL,
    SPACE_BEFORE,
    Extents,
    StudentRows,
    TeacherRows,
    TokenOverlap,
    TopKMapper,
    find_overlap,
)
from stillhouse.core.teacher.alignment.spelling import NO_TOKEN, STOP, Spelling, is_special
from stillhouse.core.teacher.own_prompt import Frame, OwnPrompt, frame_chat, frame_text, student_answers, student_chat
from stillhouse.core.teacher.view import SequenceScores, StudentSample, TeacherSequence, View, ViewedSample, as_fp32
from stillhouse.kernels.head.topk import TopK

LEADING_SPACE = re.compile(" (?! )")  # more spaces than one are indentation
PROBE_ANSWER = "7"
PROBE_THOUGHT = f"{THINK_OPEN}\n{PROBE_ANSWER}\n{THINK_CLOSE}\n\n1"  # an answer that opens with reasoning
TAG_TOKENS = 12  # enough to hold `<think>` and some space, a byte at a time
NOWHERE = -10  # the extent of a token that only one of the models reads


class _AnswerFormat(NamedTuple):
    """How a model's format writes an answer."""

    lead: str  # the space before it, if any
    closing: list[int]  # the tokens after it, up to the stop token
    follows_prompt: bool  # whether nothing but `lead` lies between the generation prompt and the answer


def _answer_format(spelling: Spelling, text_format: TextFormat) -> _AnswerFormat:
    messages = [{"role": "user", "content": "1"}, {"role": "assistant", "content": PROBE_ANSWER}]
    try:
        tokens = encode_row(Conversation(messages), text_format)
    except RowError:  # some templates insist on a system prompt
        messages.insert(0, {"role": "system", "content": "1"})
        tokens = encode_row(Conversation(messages), text_format)
    answer = tokens.answers[0]
    holds_answer = [PROBE_ANSWER in spelling.tokens[index] for index in tokens.ids[answer.start : answer.stop]]
    end = answer.start + int(np.argmax(holds_answer)) + 1
    prompt = spelling.spell(encode_history(messages[:-1], None, text_format))
    text = spelling.spell(tokens.ids[:end])
    lead = " " if text.endswith(f" {PROBE_ANSWER}") and not prompt.endswith(" ") else ""
    return _AnswerFormat(lead, tokens.ids[end : answer.stop], follows_prompt=text == prompt + lead + PROBE_ANSWER)


def _is_reasoning(sample: StudentSample, answer: AnswerSpan) -> bool:
    """Returns whether the student's answer starts with reasoning, whether it or its prompt wrote the opening tag."""
    decode = sample.row.text_format.tokenizer.decode
    before = decode(sample.ids[max(0, answer.start - TAG_TOKENS) : answer.start].tolist())
    opening = decode(sample.ids[answer.start : answer.start + TAG_TOKENS].tolist())
    return before.rstrip().endswith(THINK_OPEN) or opening.lstrip().startswith(THINK_OPEN)


class _Passage(NamedTuple):
    """Tokens that both models read. The student's spell `lead + body` and the teacher's `prefix + body`."""

    student: range  # positions in the sample
    lead: str  # a space that the student's tokenizer or template has put before the text, or nothing
    prefix: str
    teacher_ids: list[int]  # with `NO_TOKEN` for each symbol that the teacher cannot spell
    closing: list[int]  # the teacher's tokens that follow
    has_stop: bool  # whether the student's last token is a stop token, and so stands for `closing`


@dataclass
class _Transcript:
    """The teacher's sequence as it grows, with each model's tokens on one line of symbols."""

    student: Extents  # [sample length]
    has_lead: np.ndarray  # [sample length] whether the token opens with a space that the teacher does not read
    is_closing: np.ndarray  # [sample length] whether it is the stop token at a passage's end
    has_odd_closing: np.ndarray  # [sample length] whether the teacher ends that passage with no stop token
    ids: list[int] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)  # in `ids`, of each passage's tokens
    extents: list[Extents] = field(default_factory=list)  # of the same
    end: int = 0

    @staticmethod
    def of_length(length: int) -> "_Transcript":
        nowhere = Extents(np.full(length, NOWHERE), np.full(length, NOWHERE + 1))
        return _Transcript(nowhere, *np.zeros((3, length), bool))

    def add(self, passage: _Passage, student_lengths: np.ndarray, teacher: Spelling) -> None:
        """Appends a passage, whose tokens in the student's vocabulary have `student_lengths`."""
        ids = np.array(passage.teacher_ids + passage.closing, np.int64)
        is_token = ids != NO_TOKEN
        lengths = np.where(is_token, teacher.lengths[ids], 1)
        body_start = self.end + 2 + len(passage.prefix)  # after a gap, so that no token reaches across passages
        stops = body_start - len(passage.prefix) + lengths.cumsum()
        self.extents.append(Extents((stops - lengths)[is_token], stops[is_token]))
        self.positions.append(len(self.ids) + np.arange(is_token.sum()))
        self.ids += ids[is_token].tolist()

        student_stops = body_start - len(passage.lead) + student_lengths.cumsum()
        student_starts = student_stops - student_lengths
        if passage.has_stop and passage.closing:
            student_stops[-1] = stops[-1]
            self.is_closing[passage.student[-1]] = True
            self.has_odd_closing[passage.student[-1]] = teacher.tokens[passage.closing[-1]] != STOP
        if passage.lead and not passage.prefix.endswith(passage.lead):
            student_starts[0] = body_start
            self.has_lead[passage.student[0]] = True
        self.student.starts[passage.student.start : passage.student.stop] = student_starts
        self.student.stops[passage.student.start : passage.student.stop] = student_stops
        self.end = int(stops.max(initial=student_stops[-1]))

    def teacher_extents(self) -> Extents:
        return Extents(*(np.concatenate(side) for side in zip(*self.extents, strict=True)))


class _Alignment(NamedTuple):
    """What is needed to bring a sequence's scores to the student."""

    real_ids: np.ndarray  # [T] the teacher's targets
    overlap: TokenOverlap  # of the student's targets that are mapped
    is_mapped: np.ndarray  # [targets]
    labels: np.ndarray  # [targets]
    stop_ids: np.ndarray  # [targets]
    is_rollout: bool


def _unmapped_rows(alignment: _Alignment, top_k: int) -> StudentRows:
    """Returns rows for targets that cannot be mapped. They teach the data's own token, and never a sampled one."""
    targets = len(alignment.labels)
    ids = np.full((targets, top_k), NO_TOKEN)
    probs = np.zeros((targets, top_k), np.float32)
    tail = np.ones(targets)
    if not alignment.is_rollout:
        ids[:, 0] = alignment.labels
        probs[:, 0] = 1 - MIN_TAIL
        tail[:] = MIN_TAIL
    return StudentRows(ids, probs, tail, label_probs=probs[:, 0].copy(), placed_share=np.zeros(targets))


@dataclass(frozen=True)
class ByteView(View):
    """Shows a teacher the text of the student's answers, and maps its top-k back onto the student's tokens."""

    student: Spelling
    teacher: Spelling
    teacher_format: TextFormat  # it has an EOS
    prompt: OwnPrompt
    _student_leads: dict[str, str] = field(default_factory=dict)  # by the fingerprint of a source's format

    needs_label_logprobs = True
    metric_names = ("aligned_positions", "aligned_mass")

    @cached_property
    def _mapper(self) -> TopKMapper:
        return TopKMapper(self.student, self.teacher)

    @cached_property
    def _answer_format(self) -> _AnswerFormat:
        return _answer_format(self.teacher, self.teacher_format)

    def _student_lead(self, text_format: TextFormat) -> str:
        if text_format.fingerprint not in self._student_leads:
            self._student_leads[text_format.fingerprint] = _answer_format(self.student, text_format).lead
        return self._student_leads[text_format.fingerprint]

    @cached_property
    def _opening(self) -> list[int]:
        """What the teacher's tokenizer puts before a text: its BOS, or nothing."""
        ids = encode_history([{"role": "user", "content": "1"}], None, replace(self.teacher_format, template=None))
        return ids[:1] if ids[0] == self.teacher_format.tokenizer.bos_token_id else []

    @property
    def _eos(self) -> int:
        assert self.teacher_format.eos_id is not None
        return self.teacher_format.eos_id

    def read(self, sample: StudentSample) -> ViewedSample:
        if sample.images:
            raise RowError("the row has images, which a teacher under teacher.align cannot be shown")
        transcript = _Transcript.of_length(len(sample.ids))
        frame = self._frame(sample)
        if frame is None:
            transcript.ids += self._opening
            self._add(transcript, sample, self._whole_text(sample))
        else:
            used = 0
            for answer, place in frame.places.items():
                transcript.ids += frame.ids[used : place.start]
                self._add_answer(transcript, sample, answer, frame.ids[place.start : place.stop])
                used = place.stop
        return self._viewed(sample, transcript)

    def _frame(self, sample: StudentSample) -> Frame | None:
        """Returns the context of the answers, or None if the teacher reads the student's whole text as it is."""
        answers = student_answers(sample)
        if not answers:
            if not self.prompt:
                return None
            return frame_text(sample, self.prompt, self.teacher_format, keeps_special_tokens=False)
        if self.teacher_format.template is None and not self.prompt:
            roles = [message["role"] for message in student_chat(sample).messages]
            if roles not in (["user"], ["user", "assistant"]):  # only the student's template can write it
                return None
        # A sampled answer stands where a fixed one would, which need not be right after the generation prompt.
        is_reasoning = _is_reasoning(sample, answers[-1])
        as_prompt = not is_reasoning and self._follows_prompt(sample, answers)
        stand_in = PROBE_THOUGHT if is_reasoning else PROBE_ANSWER
        frame = frame_chat(sample, answers, self.prompt, self.teacher_format, as_prompt, stand_in)
        if not frame.places:
            raise RowError("the teacher's chat template leaves out every answer")
        return frame

    def _follows_prompt(self, sample: StudentSample, answers: list[AnswerSpan]) -> bool:
        """Returns whether the generation prompt is all the context, which spares rendering the whole chat."""
        chat = sample.row.chat
        is_only_the_last = len(answers) == 1 and 0 < answers[0].turn == len(chat.messages) - 1
        is_plain = sample.follows_chat or (is_only_the_last and chat.messages[-1].keys() == {"role", "content"})
        return is_plain and not chat.template_variables and self._answer_format.follows_prompt

    def _add(self, transcript: _Transcript, sample: StudentSample, passage: _Passage) -> None:
        student_ids = sample.ids[passage.student.start : passage.student.stop]
        transcript.add(passage, self.student.lengths[student_ids], self.teacher)

    def _student_text(self, sample: StudentSample, tokens: range) -> tuple[str, bool]:
        """Returns what the tokens spell before a final stop token, and whether there is one."""
        ids = sample.ids[tokens.start : tokens.stop].tolist()
        has_stop = self.student.tokens[ids[-1]] == STOP or ids[-1] == sample.row.text_format.end_of_turn_id
        return self.student.spell(ids[:-1] if has_stop else ids), has_stop

    def _whole_text(self, sample: StudentSample) -> _Passage:
        has_bos = is_special(self.student.tokens[sample.ids[0]])
        tokens = range(1 if has_bos else 0, len(sample.ids))
        text, has_stop = self._student_text(sample, tokens)
        may_be_added = self.student.adds_space or self.teacher.adds_space
        lead = " " if may_be_added and text.startswith(" ") else ""
        prefix = " " if self.teacher.adds_space else ""
        ids = self.teacher.encode(prefix + text.removeprefix(lead))
        return _Passage(tokens, lead, prefix, ids, closing=[self._eos], has_stop=has_stop)

    def _add_answer(
        self, transcript: _Transcript, sample: StudentSample, answer: AnswerSpan, own_ids: list[int]
    ) -> None:
        """Adds an answer. `own_ids` are the teacher's own for it or for its stand-in, if the frame has any."""
        tokens = range(answer.start, answer.stop)
        text, has_stop = self._student_text(sample, tokens)
        is_chat = sample.row.chat is not None
        lead, prefix = self._leads(sample, text)
        body = text.removeprefix(lead)
        closing = self._answer_format.closing if is_chat else [self._eos]
        if own_ids:
            if is_special(self.teacher.tokens[own_ids[-1]]):  # an earlier turn may close with another token
                closing = [*closing[:-1], own_ids[-1]]
            own_ids = own_ids[: len(own_ids) - len(closing)]
            start = self._start_in(own_ids, PROBE_ANSWER if sample.follows_chat else body)
            if start is not None:
                # What precedes the words, such as a channel's name or an empty thought, is context but for a space.
                header = self.teacher.spell(own_ids)[:start]
                header = header.removesuffix(body[: len(body) - len(body.lstrip(" \n"))])
                count = np.searchsorted(self.teacher.lengths[own_ids].cumsum(), len(header.rstrip(" ")), side="right")
                transcript.ids += own_ids[:count]
                prefix = header[len(self.teacher.spell(own_ids[:count])) :]
                own_ids = own_ids[count:]
        self._drop_second_tag(transcript.ids, body)
        if self.teacher.spell(own_ids) != prefix + body:
            own_ids = self.teacher.encode(prefix + body)
        self._add(transcript, sample, _Passage(tokens, lead, prefix, own_ids, closing, has_stop))

    def _leads(self, sample: StudentSample, text: str) -> tuple[str, str]:
        """Returns the space that the student's format has put before an answer's `text`, and the teacher's."""
        lead = " " if LEADING_SPACE.match(text) else ""
        student_format = sample.row.text_format
        if sample.row.chat is None or self.teacher_format.template is None:
            return lead, lead
        prefix = self._answer_format.lead
        if student_format.template is None:  # the space parts the answer from its prompt
            return lead, prefix
        if self._student_lead(student_format) and text.startswith(" "):
            return " ", prefix
        return lead and prefix, prefix  # the space is the answer's own, and may serve as the teacher's too

    def _start_in(self, own_ids: list[int], body: str) -> int | None:
        """Returns where the student's words start in the teacher's own spelling of an answer, if they are there."""
        own_text = self.teacher.spell(own_ids)
        words = body.strip(" \n")
        start = own_text.find(words) if words else len(own_text)
        if start <= 0:
            return 0 if start == 0 else None
        before = own_text[start - 1]
        return start if start < self.teacher.lengths[own_ids[0]] or before in " \n>" or is_special(before) else None

    def _drop_second_tag(self, context: list[int], body: str) -> None:
        """Removes the `<think>` that the teacher's context ends on, if the student has written one itself."""
        for count in range(1, min(len(context), TAG_TOKENS)):
            tag = self.teacher.spell(context[-count:]).strip()
            is_written = tag and body.lstrip().startswith(tag)
            if is_written and self.teacher_format.tokenizer.decode(context[-count:]).strip() == THINK_OPEN:
                del context[-count:]
                return

    def _viewed(self, sample: StudentSample, transcript: _Transcript) -> ViewedSample:
        targets = np.flatnonzero(sample.labels != NO_TARGET)
        student = Extents(transcript.student.starts[targets], transcript.student.stops[targets])
        overlap, is_mapped = find_overlap(student, transcript.teacher_extents())
        is_mapped &= sample.labels[targets] == sample.ids[targets]  # a row of ids may have other labels
        has_lead = transcript.has_lead[targets] & (overlap.written == 0)
        overlap = overlap._replace(
            written=np.where(has_lead, SPACE_BEFORE, overlap.written),
            takes_product=overlap.takes_product | transcript.has_odd_closing[targets],
        ).rows(is_mapped)

        # The teacher scores the tokens that some target overlaps.
        positions = np.concatenate(transcript.positions)
        edges = np.bincount(overlap.first, minlength=len(positions) + 1)
        edges -= np.bincount(overlap.last + 1, minlength=len(positions) + 1)
        is_scored = edges.cumsum()[:-1] > 0
        rows = is_scored.cumsum() - 1
        overlap = overlap._replace(first=rows[overlap.first], last=rows[overlap.last])
        sequence = self._sequence(transcript.ids, positions[is_scored])

        labels = sample.labels[targets].astype(np.int64)
        stop_ids = np.where(transcript.is_closing[targets], labels, self._usual_stop(sample))
        alignment = _Alignment(sequence.ids[sequence.targets], overlap, is_mapped, labels, stop_ids, sample.is_rollout)
        return ViewedSample(sequence, partial(self._to_student, alignment))

    def _sequence(self, ids: list[int], scored: np.ndarray) -> TeacherSequence:
        if len(scored) == 0:  # a scorer needs a target, though nothing will be read of it
            ids = [self._eos]
            scored = np.array([0])
        if scored[0] == 0:  # nothing predicts a first token, so it is made the start of a new document
            bos = self.teacher_format.tokenizer.bos_token_id
            ids = [self._eos if bos is None else bos, *ids]
            scored = scored + 1
        tokens = np.array(ids[: scored[-1] + 1])
        labels = np.full(len(tokens), NO_TARGET)
        labels[scored] = tokens[scored]
        return TeacherSequence(tokens, labels)

    def _usual_stop(self, sample: StudentSample) -> int:
        """Returns the token with which the student would end this kind of sample."""
        text_format = sample.row.text_format
        stop = text_format.eos_id
        if sample.row.chat is not None and text_format.end_of_turn_id is not None:
            stop = text_format.end_of_turn_id
        return NO_TOKEN if stop is None else stop

    def _student_rows(self, alignment: _Alignment, teacher: TeacherRows) -> StudentRows:
        is_mapped = alignment.is_mapped
        if is_mapped.all():
            return self._mapper.map(teacher, alignment.overlap, alignment.labels, alignment.stop_ids)
        rows = _unmapped_rows(alignment, top_k=teacher.ids.shape[1])
        if is_mapped.any():
            mapped = self._mapper.map(
                teacher, alignment.overlap, alignment.labels[is_mapped], alignment.stop_ids[is_mapped]
            )
            for whole, part in zip(rows, mapped, strict=True):
                whole[is_mapped] = part
        return rows

    def _to_student(self, alignment: _Alignment, scores: SequenceScores) -> SequenceScores:
        assert scores.top is not None and scores.label_logprobs is not None
        columns = (tensor.cpu().numpy() for tensor in (scores.label_logprobs, *scores.top))
        rows = self._student_rows(alignment, TeacherRows(alignment.real_ids, *columns))
        # A token that got nothing, such as half of a word that the student has whole, has an even share of the tail.
        label_probs = np.where(rows.label_probs > 0, rows.label_probs, rows.tail / len(self.student.tokens))
        with np.errstate(divide="ignore"):  # an empty slot has -inf
            top = TopK(torch.from_numpy(rows.ids), as_fp32(np.log(rows.probs)), as_fp32(np.log(rows.tail)))
        metrics = {"aligned_positions": as_fp32(alignment.is_mapped), "aligned_mass": as_fp32(rows.placed_share)}
        return SequenceScores(top, as_fp32(np.log(label_probs)), metrics=metrics)
