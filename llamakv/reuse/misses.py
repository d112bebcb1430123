"""Says in one line why a prompt has lost a long stored prefix, and what to do about it.

Three causes are looked for: the prefix is stored under other settings or by another llama.cpp, the chat template has
written another date into it, or the template has moved the tools. Only headers are read, and never those of another
namespace.
"""

import datetime
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.identity import FLASH_ATTENTION, REVISION, Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, matched_length
from llamakv.cache.prefix.memory import MAX_GRID, MemoryFamily
from llamakv.cache.prefix.tokens import Tokens, common_length
from llamakv.model import Model
from llamakv.prompt.capabilities import capabilities_of
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.prompt.template import has_template, template_of
from llamakv.request import Request, Started
from llamakv.settings import TemplateSettings

LEAST_LOST_TOKENS = 256
_DAYS_BACK = 31
# A date is found in a prompt by its own tokens and this many on each side.
_DATE_MARGIN = 2
_MOVED_TOKENS = 16
# How a user sets each part of an identity: with a flag, and in Python.
_REMEDIES = {
    "weights": "model file",
    "key type": "-ctk (type_k=)",
    "value type": "-ctv (type_v=)",
    FLASH_ATTENTION: "-fa (flash_attn=)",
    "exact": "--exact (exact=) and device",
    "adapters": "--lora (set_adapters)",
    "long context": "-c (n_ctx=)",
    "RoPE settings": "rope_ and yarn_ arguments",
}


def warn_of_miss(reason: str) -> None:
    logging.getLogger("llamakv").warning("%s", reason)


class MissExplainer:
    """Explains the misses of one model under one set of template settings. Any thread may use it.

    The `tell_of` methods give the first reason to `tell`, and look for no more after that.
    """

    def __init__(self, model: Model, template: TemplateSettings, tell: Callable[[str], None] = warn_of_miss) -> None:
        self._model = model
        self._template = template
        self._tell = tell
        self._has_told = False
        self._identities: dict[str, Identity | None] = {}
        self._dates: dict[datetime.date, list[tuple[datetime.date, Tokens, Tokens]]] = {}

    def of_request(self, request: Request, started: Started) -> str | None:
        """Return why an engine's request has lost a long prefix, or None."""
        return self._reason(self._identity_of(request, started), request.prompt.tokens, started, request.has_tools)

    def tell_of_request(self, request: Request, started: Started) -> None:
        self.tell_of(self._identity_of(request, started), request.prompt.tokens, started, has_tools=request.has_tools)

    def tell_of(self, identity: Identity | None, prompt: Tokens, started: Started, *, has_tools: bool = False) -> None:
        if not self._has_told and (reason := self._reason(identity, prompt, started, has_tools)):
            self._has_told = True
            self._tell(reason)

    def _identity_of(self, request: Request, started: Started) -> Identity | None:
        if request.scores_prompt or not has_long_miss(started):
            return None
        return self._model.identity(wait=False, adapters=request.adapters, namespace=request.namespace)

    def _reason(self, identity: Identity | None, prompt: Tokens, started: Started, has_tools: bool) -> str | None:
        """Return why a prompt has lost a long prefix, or None if it has not, or if the cause is none of the three."""
        family = self._model.family
        if identity is None or family is None or started.stats.replayed or not has_long_miss(started):
            return None
        reused = started.stats.cached_tokens
        try:
            with self._model.in_use(), memos_of(identity.settings["namespace"]):
                return (
                    self._other_settings(identity, prompt, reused)
                    or self._other_date(identity, family, prompt, reused)
                    or self._moved_tools(identity, family, prompt, started.diverged_at if has_tools else None)
                )
        except Exception as error:  # An explanation must never cost an answer.
            logging.getLogger("llamakv").debug("could not explain a miss: %r", error)
            return None

    def _other_settings(self, identity: Identity, prompt: Tokens, reused: int) -> str | None:
        losses = []
        for other in self._same_model(identity):
            pieces = Matcher(self._model.store, PrefixKeys(other.key, prompt)).match(
                other.settings.get("grid") or MAX_GRID
            )
            lost = matched_length(pieces) - reused
            if lost >= LEAST_LOST_TOKENS and not (
                identity.twin and other.key == identity.twin.key and self._model.can_share(identity)
            ):
                losses.append((lost, identity.differences(other), other))
        if not losses:
            return None
        lost, names, other = max(losses, key=lambda loss: (loss[0], -len(loss[1])))
        if REVISION in names:
            return (
                f"{lost:,} more tokens were stored by another llama.cpp, and cannot be used; "
                "`llamakv warm --pins` computes the pins again"
            )
        # Flash attention on and off share entries, but a quantized V needs it on, and exact mode off.
        if not {"value type", "exact"} & set(names):
            names = [name for name in names if name != FLASH_ATTENTION] or names
        shown = ", ".join(_difference(name, identity, other) for name in names)
        remedy = " and ".join(_REMEDIES.get(name, name) for name in names)
        return f"{lost:,} more tokens are stored under other settings ({shown}); use the same {remedy} to reuse them"

    def _same_model(self, identity: Identity) -> list[Identity]:
        """Return the other identities that have KV of this model in this namespace."""
        store, known = self._model.store, self._identities
        keys = store.stored_keys(kinds.MODEL, flush=False)
        self._identities = current = {key: known.get(key) or Identity.stored(store, key) for key in keys}
        return [
            other
            for other in filter(None, current.values())
            if other.key != identity.key
            and not other.has_scores
            and other.settings.get("namespace") == identity.settings["namespace"]
            and (other.settings.get("weights") == identity.settings["weights"] or other.name == identity.name)
        ]

    def _other_date(self, identity: Identity, family: MemoryFamily, prompt: Tokens, reused: int) -> str | None:
        for day, todays, its in self._earlier_dates():
            position = _find(todays, prompt)
            if position is None:
                continue
            as_then = np.concatenate([prompt[:position], its, prompt[position + len(todays) :]])
            stored = self._model.cache.stored_length(identity, family, as_then, len(as_then))
            if stored - reused >= LEAST_LOST_TOKENS and stored >= position + len(its):
                return (
                    f"the chat template writes the date, so {stored - reused:,} tokens from {day} no longer match; "
                    f"--date {day} (an Engine's date=) keeps them, and `llamakv warm --watch` renews pins at midnight"
                )
        return None

    def _earlier_dates(self) -> list[tuple[datetime.date, Tokens, Tokens]]:
        """Return each recent day on which the template wrote other tokens, with today's tokens and that day's."""
        today = self._template.date or datetime.date.today()
        if (dates := self._dates.get(today)) is None:
            dates = []
            if has_template(self._model, self._template):
                now = self._sample_on(today)
                if not np.array_equal(now, self._sample_on(today - datetime.timedelta(400))):
                    days = (today - datetime.timedelta(count) for count in range(1, _DAYS_BACK + 1))
                    dates = [(day, *spans) for day in days if (spans := _differing_spans(now, self._sample_on(day)))]
            self._dates = {today: dates}
        return dates

    def _sample_on(self, day: datetime.date) -> Tokens:
        chat = ChatInput([{"role": "user", "content": "Hi"}], replace(self._template, date=day))
        return render_chat(self._model, chat).prompt.tokens

    def _moved_tools(
        self, identity: Identity, family: MemoryFamily, prompt: Tokens, position: int | None
    ) -> str | None:
        """Explain a prompt that leaves a stored one at `position`, if the stored text there comes later in it."""
        if position is None or not self._moves_tools:
            return None
        pieces = Matcher(self._model.store, self._model.cache.keys_of(identity, family, prompt[:position])).match(
            family.grid
        )
        if matched_length(pieces) < position:
            return None
        segment = pieces[-1].segment
        moved = segment.tokens[position - segment.start :][:_MOVED_TOKENS]
        if len(moved) < _MOVED_TOKENS // 2 or _find(moved, prompt[position + 1 :]) is None:
            return None
        return (
            "the chat template moves the tools to the latest question in every turn, so they are prefilled again; "
            "give a template that keeps them first with --chat-template-file (chat_template=)"
        )

    @cached_property
    def _moves_tools(self) -> bool:
        if not has_template(self._model, self._template):
            return False
        template = template_of(self._model, self._template, has_tools=True)
        return capabilities_of(template, self._template.variables).moves_tools


def has_long_miss(started: Started) -> bool:
    """Return whether so much of a prompt is prefilled that it may have lost a long prefix."""
    return started.stats.prompt_tokens - started.stats.cached_tokens >= LEAST_LOST_TOKENS


def _difference(name: str, here: Identity, there: Identity) -> str:
    """Name a setting that differs, with its two values if they are short."""
    values = [json.dumps(each.settings.get(name)) for each in (here, there)]
    return f"{name}: {values[0]} here, {values[1]} there" if len("".join(values)) <= 20 else name


def _differing_spans(first: Tokens, second: Tokens) -> tuple[Tokens, Tokens] | None:
    """Return the tokens in which two prompts differ, with a margin, or None if they are equal."""
    start = common_length(first, second)
    if start == len(first) == len(second):
        return None
    same_end = common_length(first[start:][::-1], second[start:][::-1])
    start = max(0, start - _DATE_MARGIN)
    after = max(0, same_end - _DATE_MARGIN)
    return first[start : len(first) - after], second[start : len(second) - after]


def _find(part: Tokens, tokens: Tokens) -> int | None:
    """Return where `part` first stands in `tokens`, or None."""
    starts = np.flatnonzero(tokens == part[0]).tolist()
    return next((start for start in starts if np.array_equal(tokens[start : start + len(part)], part)), None)
