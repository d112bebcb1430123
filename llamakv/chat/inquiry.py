"""`chat --in-parts`: puts one question to each part of the documents, and gathers the findings for the answer.

Each part is first asked whether it has the answer, which takes one token. Those that may are then asked for it. Both
follow the part, so that another question reuses its KV. The turn's own prompt has the findings in place of the files.

A small model that may reply "not mentioned" says so even where the fact stands, and one that must answer invents a
reply in every part. Its probability of a yes still ranks the parts well, so that is what chooses them. Such a model
also overlooks a sentence in a long text, so a sentence that is worded like the question is repeated after its part.
For the same reason, the finding of a part that is clearly the most relevant is repeated after the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.files import listed, names_of, without_name_tags
from llamakv.chat.parts import DocumentPart, split_into_parts
from llamakv.chat.passages import closest_passages
from llamakv.chat.runner import Finding, StreamedReply, TurnRunner
from llamakv.conversations.conversation import (
    DOCUMENT_SEPARATOR,
    Conversation,
    Document,
    Turn,
    current_documents,
    message_text,
)
from llamakv.errors import LlamaKVError
from llamakv.protocols.completions import Json
from llamakv.request import Reasoning, Text
from llamakv.settings import PromptSource

_SCREENING_PROMPT = 'Does the text above contain all or part of the answer to the question "{}"? Answer Yes or No.'
_PASSAGE_PROMPT = 'The text above says: "{}"'
# After `_PASSAGE_PROMPT`, a small model often denies what it has just been shown. In this familiar form it does not.
_FINDING_PROMPT = "Context: {}\n\nQuestion: {}"
_BEST_FINDING_PROMPT = "The most relevant note says: {}"
_ANSWER_PROMPT = "Answer from the notes above, which are from my files: {}"
_SCREENING = {"max_tokens": 1, "logprobs": True, "top_logprobs": 10}
# A part is passed over if its relevance is less than this share of the best part's.
_LEAST_RELATIVE_RELEVANCE = 1 / 2
# A part with this share of the best one's relevance counts as its equal.
_AS_RELEVANT = 0.75
# Where Yes and No together are less likely than this, the model has not answered, as when it thinks first.
_LEAST_VERDICT_PROBABILITY = 0.2
# These are shares of the context. The room for a question is fixed, or each question would move the parts' boundaries.
_FINDING_SHARE = 1 / 8
_QUESTION_SHARE = 1 / 16
_MOST_FINDING_TOKENS = 1024
_MOST_QUESTION_TOKENS = 256
_MOST_PASSAGE_TOKENS = 128
# Text with more characters than this for each token of room is taken not to fit, and is not counted.
_MOST_CHARACTERS_PER_TOKEN = 12


class Inquiry:
    """One turn's question, and the parts of all that the conversation and that turn have attached."""

    def __init__(self, runner: TurnRunner, conversation: Conversation, turn: Turn) -> None:
        self._runner = runner
        self._question = turn.user
        self._documents = current_documents([*conversation.turns_before(turn), turn])
        self._source = PromptSource("conversation", conversation.id, turn.id)
        template = conversation.template
        # Thinking would use up the room for a finding, so it takes `--reasoning on`.
        template = replace(template, reasoning="off") if template.reasoning == "auto" else template
        self._writer = replace(runner.writer(conversation), template=template, history=())
        self._finding_tokens = min(_MOST_FINDING_TOKENS, int(runner.first_context_tokens * _FINDING_SHARE))
        self.findings: list[Finding] = []
        """What the parts that were asked have said, the most relevant first."""
        self.calls: list[CallStats] = []
        self.is_doubtful = False
        """Whether the model has said of every part that it does not have the answer."""
        self.cut_off = 0
        """How many findings were longer than their room."""

    @cached_property
    def parts(self) -> list[DocumentPart]:
        return split_into_parts(self._documents, self._fits)

    def prompt_for_answer(self, report: Callable[[int], None]) -> str:
        """Ask the parts, and return the message that asks for the answer from their findings.

        `report` gets the number of parts that are done, before each request. It may raise to end the work.
        """
        relevances: list[float | None] = []
        answers: dict[int, str] = {}
        passages = self._passages()
        for index, (part, passage) in enumerate(zip(self.parts, passages, strict=True)):
            report(index)
            relevances.append(relevance := self._relevance_of(_pointing_to(passage, part)))
            if relevance is None or relevance >= _LEAST_RELATIVE_RELEVANCE:
                report(index)
                # No better part can rule it out, and its KV is at hand now.
                answers[index] = self._answer_from(part, passage)
        best = max(filter(None, relevances), default=0.0)
        self.is_doubtful = None not in relevances and best < _LEAST_RELATIVE_RELEVANCE
        ranks = [best if relevance is None else relevance for relevance in relevances]
        # Parts that are about as relevant keep their order, which matters to a summary.
        leading = [index for index, rank in enumerate(ranks) if rank >= best * _AS_RELEVANT]
        for index in dict.fromkeys([*leading, *range(len(ranks))]):
            if index not in answers and ranks[index] >= best * _LEAST_RELATIVE_RELEVANCE:
                report(len(ranks) - 1)
                answers[index] = self._answer_from(self.parts[index], passages[index])
            if answers.get(index):
                self.findings.append(Finding(names_of(self.parts[index]), answers[index]))
        notes = _as_notes(self._condensed(self.findings, lambda: report(len(ranks) - 1)))
        if len(leading) == 1 and len(self.findings) > 1 and answers[leading[0]]:
            repeating = [*notes, Document(None, _BEST_FINDING_PROMPT.format(answers[leading[0]]))]
            notes = repeating if self._fits(repeating) else notes
        return message_text(notes, _ANSWER_PROMPT.format(self._question))

    def _passages(self) -> list[str | None]:
        """Return the passage to repeat after each part. A part has none if that would take the room for a finding."""
        texts = ["\n".join(map(without_name_tags, part)) for part in self.parts]
        closest = closest_passages(texts, self._question)
        room = self._runner.first_context_tokens - self._finding_tokens
        return [
            passage if passage and self._count(_pointing_to(passage, part), self._question) <= room else None
            for passage, part in zip(closest, self.parts, strict=True)
        ]

    def _relevance_of(self, part: DocumentPart) -> float | None:
        """Return how likely the model is to say that a part has the answer, or None if it says neither yes nor no."""
        pieces: list[Text | Reasoning] = []
        self._run(Turn(_SCREENING_PROMPT.format(self._question), documents=part), _SCREENING, pieces.append)
        tokens = (token for piece in pieces if isinstance(piece, Text) for token in piece.logprobs)
        words = [(word.strip().lower(), logprob) for token in tokens for word, logprob in token.alternatives]
        yes, no = (sum(math.exp(logprob) for word, logprob in words if word == each) for each in (b"yes", b"no"))
        return yes / (yes + no) if yes + no >= _LEAST_VERDICT_PROBABILITY else None

    def _answer_from(self, part: DocumentPart, passage: str | None = None) -> str:
        question = _FINDING_PROMPT.format(passage, self._question) if passage else self._question
        reply = self._run(Turn(question, documents=part), {"max_tokens": self._finding_tokens}, lambda piece: None)
        self.cut_off += reply.ending == "length"
        return reply.text.strip()

    def _run(self, turn: Turn, sampling: Json, show: Callable[[Text | Reasoning], None]) -> StreamedReply:
        """Answer a turn that has no history. The user's sampling, schema and stop texts are for the final answer."""
        planned, request, response = self._runner.plan_alone(self._writer, turn, sampling | {"temperature": 0})
        reply = StreamedReply(response)
        submission = self._runner.engine(planned.context_tokens).submit([replace(request, source=self._source)])
        reply.read(submission, show, lambda done, total, is_fetching: None)
        self.calls += filter(None, [reply.stats])
        return reply

    def _condensed(self, findings: list[Finding], before_request: Callable[[], None]) -> list[Finding]:
        """Return findings that fit in the context. Where they are too many, groups of them are asked as parts are."""
        while len(groups := self._groups_of(findings)) > 1:
            if len(groups) == len(findings):
                raise LlamaKVError("the context has no room to combine the parts' findings; raise -c")
            findings = []
            for group in groups:
                before_request()
                files = list(dict.fromkeys(name for finding in group for name in finding.files))
                findings.append(Finding(files, self._answer_from(_as_notes(group)) if group[1:] else group[0].text))
        return findings

    def _groups_of(self, findings: Sequence[Finding]) -> list[list[Finding]]:
        """Return the findings in as few groups as fit in the context."""
        groups: list[list[Finding]] = []
        for finding in findings:
            if groups and self._fits(_as_notes([*groups[-1], finding])):
                groups[-1].append(finding)
            else:
                groups.append([finding])
        return groups

    def _fits(self, part: DocumentPart) -> bool:
        is_countable = sum(len(document.text) for document in part) <= self._room * _MOST_CHARACTERS_PER_TOKEN
        return is_countable and self._count(part, "?") <= self._room

    @cached_property
    def _room(self) -> int:
        """How many tokens a part may have without a passage and the question. Only a long question makes that fewer."""
        size = self._runner.first_context_tokens
        without_question = self._count([], "?")
        passage_tokens = min(_MOST_PASSAGE_TOKENS, int(size * _QUESTION_SHARE))
        question_tokens = max(1, min(_MOST_QUESTION_TOKENS, int(size * _QUESTION_SHARE)))
        while question_tokens < self._count([], self._question) - without_question:
            question_tokens *= 2
        room = size - self._finding_tokens - question_tokens - passage_tokens
        if room - without_question < 2 * self._finding_tokens:
            raise LlamaKVError(
                f"the system prompt and the question leave too little of a context of {size:,} tokens for the parts; "
                "shorten them or raise -c"
            )
        return room

    def _count(self, part: DocumentPart, question: str) -> int:
        return self._writer.count_tokens(Turn(_SCREENING_PROMPT.format(question), documents=part), 0)


def without_documents(conversation: Conversation) -> Conversation:
    """Return a conversation as the prompt of a turn in parts shows it: with only its questions and answers."""
    turns = [replace(turn, user=turn.user or "(Files.)", documents=[]) for turn in conversation.turns]
    return replace(conversation, turns=turns)


def _pointing_to(passage: str | None, part: DocumentPart) -> DocumentPart:
    """Return a part with its passage, if it has one, repeated at its end."""
    return [*part, Document(None, _PASSAGE_PROMPT.format(passage))] if passage else part


def _as_notes(findings: Sequence[Finding]) -> DocumentPart:
    """Return findings as the model reads them: each under the names of its files.

    They have no tags, because a small model copies a note's heading into its answer.
    """
    notes = (f"From {listed(each.files)}:\n{each.text}" for each in findings)
    return [Document(None, DOCUMENT_SEPARATOR.join(notes))]
