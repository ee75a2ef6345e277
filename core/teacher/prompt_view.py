"""The view of a teacher that has the student's tokenizer and a prompt of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.rows.types import NO_TARGET, RowError, Tokens
from stillhouse.core.data.tokens.images import place_images
from stillhouse.core.model.batch import Image
from stillhouse.core.teacher.own_prompt import OwnPrompt, frame_chat, frame_text, student_answers
from stillhouse.core.teacher.sequences import TeacherSequence
from stillhouse.core.teacher.view import Reading, StudentSample


@dataclass(frozen=True)
class PromptView:
    """The teacher scores the student's very tokens, after another context in the student's chat template."""

    prompt: OwnPrompt
    keeps_targets: bool = True
    metric_names: Sequence[str] = ()

    def read(self, sample: StudentSample) -> Reading:
        text_format = sample.row.text_format
        answers = student_answers(sample)
        if answers:
            frame = frame_chat(sample, answers, self.prompt, text_format, as_prompt=sample.is_rollout)
        else:
            frame = frame_text(sample, self.prompt, text_format, keeps_special_tokens=True)

        ids: list[int] = []
        labels: list[int] = []
        frame_used = 0
        sample_used = 0  # two answers may share a token that straddles them
        for answer, place in frame.places.items():
            context = frame.ids[frame_used : place.start]
            tokens = slice(max(answer.start, sample_used), answer.stop)
            ids += context + sample.ids[tokens].tolist()
            labels += [NO_TARGET] * len(context) + sample.labels[tokens].tolist()
            frame_used = place.stop
            sample_used = answer.stop
        if len(labels) - labels.count(NO_TARGET) != np.count_nonzero(sample.labels != NO_TARGET):
            raise RowError("with the teacher's own prompt, the chat template leaves out one of the answers")
        if labels[0] != NO_TARGET:
            raise RowError("teacher.prompt_template gives an empty prompt")

        placed = Tokens(ids, labels)
        images: list[Image] = []
        if sample.images:
            # The ids of plain text are the student's, where placeholders are wide already.
            placed, images = place_images(placed, sample.images, text_format.images.vision.image_token)
        sequence = TeacherSequence(np.array(placed.ids), np.array(placed.labels), images)
        return Reading(sequence, to_student=lambda scores: scores)
