"""What a batch would decode, worked out without decoding."""

from dataclasses import dataclass, field

from llamakv.engine.planning import plan
from llamakv.engine.windows import Rows, read_windows
from llamakv.llama.model import Model
from llamakv.prefix import kinds
from llamakv.prefix.matching import Matcher, PrefixKeys
from llamakv.request import Request
from llamakv.wrapper.llama import CachedLlama, model_of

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


def estimate(llm: CachedLlama, rows: Rows) -> Estimate:
    model, total = model_of(llm), Estimate()
    earlier_prefixes: set[str] = set()
    for window in read_windows(llm, rows):
        total.rows += len(window.rows) + len(window.errors)
        total.error_count += len(window.errors)
        total.errors = sorted(total.errors + [(i, r["error"]["message"]) for i, r in window.errors])[:_LISTED_ERRORS]
        for group in window.by_adapters():
            # A prompt counts once, however many choices it has.
            requests = [request for row, choice, request in group if choice % row.body.n == 0]
            total.first_prompt = total.first_prompt or model.vocabulary.describe(requests[0].prompt.tokens)
            total.prompt_tokens += sum(len(request.prompt.tokens) for request in requests)
            for namespace in {request.namespace for request in requests}:
                alike = [request for request in requests if request.namespace == namespace]
                total.reused_tokens += _reused_tokens(model, alike, earlier_prefixes)
    return total


def _reused_tokens(model: Model, requests: list[Request], earlier_prefixes: set[str]) -> int:
    family, identity = model.family, model.identity(adapters=requests[0].adapters, namespace=requests[0].namespace)
    if family is None:
        return 0
    reused, prompts = 0, [request.prompt.tokens for request in requests]
    for index, branches in plan(prompts):
        keys = PrefixKeys(identity.key if identity else "", prompts[index])
        stored = Matcher(model.store, keys).resumable_length(family, len(keys.tokens) - 1)
        prefixes = {keys.key(kinds.BLOCK, length): length for length in branches}
        reused += max([stored, *(length for key, length in prefixes.items() if key in earlier_prefixes)])
        earlier_prefixes.update(prefixes)
    return reused
