"""What a job would decode, worked out without decoding."""

from dataclasses import dataclass, field, replace

from llamakv.batching.planning import plan
from llamakv.batching.row import Row, error_result, rendered_tokens
from llamakv.batching.windows import Requests, read_windows
from llamakv.prefix import kinds
from llamakv.prefix.matching import Matcher, PrefixKeys
from llamakv.wrapper.llama import CachedLlama, session_of
from llamakv.wrapper.session import Session

_LISTED_ERRORS = 5


@dataclass
class Estimate:
    rows: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    first_prompt: str | None = None
    errors: list[tuple[int, str]] = field(default_factory=list)
    """The first few."""
    error_count: int = 0


def estimate(llm: CachedLlama, requests: Requests) -> Estimate:
    session, total = session_of(llm), Estimate()
    earlier_prefixes: set[str] = set()
    for window in read_windows(llm, requests):
        total.rows += len(window.rows) + len(window.errors)
        rendered = []
        for row in window.rows:
            try:
                rendered.append(replace(row, tokens=rendered_tokens(session, row)))
            except Exception as error:
                window.errors.append((row.index, error_result(error)))
        window.rows = rendered
        total.error_count += len(window.errors)
        total.errors = sorted(total.errors + [(i, r["error"]["message"]) for i, r in window.errors])[:_LISTED_ERRORS]
        if rendered and total.first_prompt is None:
            total.first_prompt = session.handle.vocabulary.describe(rendered[0].tokens)
        for rows in window.by_adapters():
            prompt_tokens = sum(len(row.tokens) for row in rows)
            total.prompt_tokens += prompt_tokens
            total.reused_tokens += prompt_tokens - _tokens_to_decode(session, rows, earlier_prefixes)
    return total


def _tokens_to_decode(session: Session, rows: list[Row], earlier_prefixes: set[str]) -> int:
    family, identity = session.family, session.model.under(rows[0].adapters)
    if family is None:
        return sum(len(row.tokens) for row in rows)
    decoded = 0
    for step in plan(rows):
        stored = 0
        if identity:
            keys, limit = PrefixKeys(identity.key, step.tokens), len(step.tokens) - (step.row is not None)
            stored = Matcher(session.store, keys).resumable_length(family, limit)
            if step.row is None:
                key = keys.key(kinds.BLOCK, limit)
                stored = limit if key in earlier_prefixes else stored
                earlier_prefixes.add(key)
        decoded += len(step.tokens) - max(step.start, stored)
    return decoded
