"""`chat --in-parts`: puts one question to each part of the documents, and gathers the findings for the answer.

The question follows its part, so that another question reuses the part's KV. The turn's own prompt then has the
findings in place of the documents.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.files import listed, names_of
from llamakv.chat.parts import Part, split_into_parts
from llamakv.chat.runner import Finding, StreamedReply, TurnRunner
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Conversation, Document, Turn, current_documents
from llamakv.errors import LlamaKVError
from llamakv.settings import PromptSource

_PART_PROMPT = "Quote what the text above says about this question, or reply NONE if it says nothing about it: {}"
_ANSWER_PROMPT = "Each note above is from a part of my files. Answer from the notes, and name the file: {}"
_NO_FINDINGS = "No part of my files says anything about this question. Tell me so: {}"
_NOTHING = re.compile(r"\W*none\W*", re.IGNORECASE)
# These are shares of the context. The room for a question is fixed, or each question would move the parts' boundaries.
_FINDING_SHARE = 1 / 8
_QUESTION_SHARE = 1 / 16
_MOST_FINDING_TOKENS = 1024
_MOST_QUESTION_TOKENS = 256
# Text with more characters than this for each token of room is taken not to fit, and is not counted.
_MOST_CHARACTERS_PER_TOKEN = 12


class Inquiry:
    """One turn's question, and the parts of all that the conversation and that turn have attached."""

    def __init__(self, runner: TurnRunner, conversation: Conversation, turn: Turn) -> None:
        self._runner = runner
        self._turn = turn
        self._documents = current_documents([*conversation.turns_before(turn), turn])
        self._source = PromptSource("conversation", conversation.id, turn.id)
        template = conversation.template
        # Thinking would use up the room for a finding, so it takes `--reasoning on`.
        template = replace(template, reasoning="off") if template.reasoning == "auto" else template
        self._writer = replace(runner.writer(conversation), template=template, history=())
        self._finding_tokens = min(_MOST_FINDING_TOKENS, int(runner.first_context_tokens * _FINDING_SHARE))
        self.findings: list[Finding] = []
        """What the parts have said so far. A part that had nothing to say has no finding."""
        self.calls: list[CallStats] = []
        self.cut_off = 0
        """How many findings were longer than their room."""

    @cached_property
    def parts(self) -> list[Part]:
        return split_into_parts(self._documents, self._fits)

    def prompt_for_answer(self, check: Callable[[], None], report: Callable[[int, int], None]) -> str:
        """Ask each part, and return the message that asks for the answer from their findings.

        `check` runs before each part, and may raise. `report` often gets how many parts are done, and of how many.
        """
        for done, part in enumerate(self.parts):
            check()
            if text := self._ask(part, partial(report, done, len(self.parts))):
                self.findings.append(Finding(names_of(part), text))
        findings = self.findings
        while len(groups := self._groups_of(findings)) > 1:
            if len(groups) == len(findings):
                raise LlamaKVError("the context has no room to combine the parts' findings; raise -c")
            findings = []
            for group in groups:
                check()
                if text := self._ask(_as_notes(group), lambda: None) if group[1:] else group[0].text:
                    findings.append(Finding(list(dict.fromkeys(name for each in group for name in each.files)), text))
        if not findings:
            return _NO_FINDINGS.format(self._turn.user)
        return Turn(_ANSWER_PROMPT.format(self._turn.user), documents=_as_notes(findings)).text

    def _ask(self, part: Part, report: Callable[[], None]) -> str:
        """Return what a part says about the question, or "" if it says nothing."""
        turn = Turn(_PART_PROMPT.format(self._turn.user), documents=part)
        sampling = {"max_tokens": self._finding_tokens, "temperature": 0}
        _, request, response = self._runner.plan_alone(self._writer, turn, sampling)
        reply = StreamedReply(response)
        engine = self._runner.engine(self._runner.model.context_tokens)
        reply.read(engine.submit([replace(request, source=self._source)]), lambda piece: report(), lambda *_: report())
        self.calls += filter(None, [reply.stats])
        self.cut_off += reply.ending == "length"
        return "" if _NOTHING.fullmatch(reply.text) else reply.text.strip()

    def _groups_of(self, findings: Sequence[Finding]) -> list[list[Finding]]:
        """Return the findings in as few groups as fit in the context."""
        groups: list[list[Finding]] = []
        for finding in findings:
            if groups and self._fits(_as_notes([*groups[-1], finding])):
                groups[-1].append(finding)
            else:
                groups.append([finding])
        return groups

    def _fits(self, part: Part) -> bool:
        is_countable = sum(len(document.text) for document in part) <= self._room * _MOST_CHARACTERS_PER_TOKEN
        return is_countable and self._count(part, "?") <= self._room

    @cached_property
    def _room(self) -> int:
        """How many tokens a part's prompt may have without the question. Only a long question makes that fewer."""
        size = self._runner.first_context_tokens
        without_question = self._count([], "?")
        question_tokens = max(1, min(_MOST_QUESTION_TOKENS, int(size * _QUESTION_SHARE)))
        while question_tokens < self._count([], self._turn.user) - without_question:
            question_tokens *= 2
        room = size - self._finding_tokens - question_tokens
        if room - without_question < 2 * self._finding_tokens:
            raise LlamaKVError(
                f"the system prompt and the question leave too little of a context of {size:,} tokens for the parts; "
                "shorten them or raise -c"
            )
        return room

    def _count(self, part: Part, question: str) -> int:
        return self._writer.count_tokens(Turn(_PART_PROMPT.format(question), documents=part), 0)


def without_documents(conversation: Conversation) -> Conversation:
    """Return a conversation as the prompt of a turn in parts shows it: with only its questions and answers."""
    turns = [replace(turn, user=turn.user or "(Files.)", documents=[]) for turn in conversation.turns]
    return replace(conversation, turns=turns)


def _as_notes(findings: Sequence[Finding]) -> Part:
    """Return findings as the model reads them: each under the names of its files."""
    notes = (
        f"<note from={json.dumps(listed(each.files), ensure_ascii=False)}>\n{each.text}\n</note>" for each in findings
    )
    return [Document(None, DOCUMENT_SEPARATOR.join(notes))]
