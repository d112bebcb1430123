"""`explain`: says how much of a prompt would be reused, and why not more."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llamakv.cache import kinds
from llamakv.cache.manage.stats import identities, short_id
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, Piece, PrefixKeys, Segment, matched_length
from llamakv.cache.prefix.memory import MAX_GRID, SequenceMemory
from llamakv.cache.prefix.restore import plan_restore
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length
from llamakv.llamacpp.memory import main_memory
from llamakv.model import Model
from llamakv.reuse.preview import Preview

_EXCERPT_TOKENS = 24


@dataclass(frozen=True)
class Difference:
    """The first token at which the prompt leaves the stored prompt that it follows longest."""

    position: int
    before: str
    prompt_text: str
    stored_text: str
    is_in_date: bool = False
    """Whether it lies in the date that the chat template writes."""


@dataclass(frozen=True)
class OtherIdentity:
    """Other settings under which more of the prompt is stored. Each that differs is given as (here, stored)."""

    model: str
    model_id: str
    matched_tokens: int
    settings: dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Explanation:
    """What a call with some prompt would reuse, from where, and what keeps it from reusing more."""

    prompt_tokens: int
    cached_tokens: int = 0
    live_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    matched_tokens: int = 0
    """How many stored tokens match. A model that cannot rewind resumes from the last checkpoint among them."""
    difference: Difference | None = None
    other_identities: list[OtherIdentity] = field(default_factory=list)


class HeldPrefix(NamedTuple):
    """What a wrapped `Llama`'s context holds now, which a call could go on from."""

    memory: SequenceMemory
    tokens: Tokens
    has_logits: bool


def explain(preview: Preview, identity: Identity | None, held: HeldPrefix | None = None) -> Explanation:
    """Work out what a prompt would reuse, and where it leaves what is stored. Nothing is decoded or changed."""
    model, prompt = preview.model, preview.rendered.tokens
    if model.family is None or identity is None or not len(prompt):
        return Explanation(len(prompt))
    held = held or HeldPrefix(main_memory(model.llm.ctx, model.family), NO_TOKENS, has_logits=False)
    # KV has no logits, so the last token is decoded again unless the context has just done that.
    is_ready = held.has_logits and len(held.tokens) == len(prompt) == common_length(held.tokens, prompt)
    limit = len(prompt) if is_ready else len(prompt) - 1
    owner = model.cache.owner_of(identity, model.family, prompt)
    plan = plan_restore(held.memory, held.tokens, model.store, PrefixKeys(owner.key, prompt), limit)
    matched = matched_length(plan.pieces)
    difference = _difference(model, owner, prompt, plan.pieces)
    if difference and difference.position in preview.date_positions():
        difference = replace(difference, is_in_date=True)
    return Explanation(
        len(prompt),
        plan.length,
        plan.kept,
        plan.tokens_from("ram"),
        plan.tokens_from("disk"),
        matched,
        difference,
        _other_identities(model, identity, prompt, matched),
    )


def _difference(model: Model, identity: Identity, prompt: Tokens, pieces: list[Piece]) -> Difference | None:
    position = matched_length(pieces)
    if position == len(prompt):
        return None
    stored = _stored_after(model, pieces[-1].key if pieces else identity.key, prompt, position, pieces[-1:])
    if not len(stored):
        return None
    describe = model.vocabulary.describe
    before = prompt[max(0, position - _EXCERPT_TOKENS) : position]
    after = prompt[position : position + _EXCERPT_TOKENS]
    return Difference(position, describe(before), describe(after), describe(stored[:_EXCERPT_TOKENS]))


def _stored_after(model: Model, parent: str, prompt: Tokens, position: int, last: list[Piece]) -> Tokens:
    """Return how a stored prompt goes on after `position`, or no tokens. `last` is the last piece, if any."""
    if last and last[0].segment.end > position:
        return last[0].segment.tokens[position - last[0].segment.start :]
    # The difference falls between two segments. Children are keyed by their own tokens, so only a scan finds one.
    for key in sorted(model.store.stored_keys(kinds.SEGMENT)):
        found = model.store.first(key)
        segment = Segment.unpack(found.record.note) if found and found.record.parent == parent else None
        if segment and segment.start + common_length(segment.tokens, prompt[segment.start :]) == position < segment.end:
            return segment.tokens[position - segment.start :]
    return NO_TOKENS


def _other_identities(model: Model, identity: Identity, prompt: Tokens, matched: int) -> list[OtherIdentity]:
    """Return the other identities that have more than `matched` tokens of the prompt, the best first."""
    others = []
    for key, other in identities(model.store).items():
        pieces = Matcher(model.store, PrefixKeys(key, prompt)).match(other.settings.get("grid") or MAX_GRID)
        if key != identity.key and not other.has_scores and matched_length(pieces) > matched:
            settings = {
                name: (identity.settings.get(name), other.settings.get(name)) for name in identity.differences(other)
            }
            others.append(OtherIdentity(other.name, short_id(key), matched_length(pieces), settings))
    return sorted(others, key=lambda other: (-other.matched_tokens, len(other.settings)))
