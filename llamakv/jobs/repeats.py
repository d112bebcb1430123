"""Finds a job's equal requests whose answer is deterministic, so that it is computed only once."""

import json
import sqlite3

from llamakv.jobs.answers import Result
from llamakv.jobs.columns import json_digest
from llamakv.jobs.rows import media_digest
from llamakv.jobs.spec import RequestFields
from llamakv.llamacpp.sampling import fixed_seed
from llamakv.settings import TemplateSettings


class Repeats:
    """The results of one run's deterministic requests, each under its request's key."""

    def __init__(self, template: TemplateSettings) -> None:
        self._may_reason = template.reasoning == "on" or bool(template.variables)
        # A nameless database spills to a temporary file, which keeps memory flat however many rows there are.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE results (key BLOB PRIMARY KEY, result TEXT)")

    def key_of(self, request: RequestFields) -> bytes | None:
        """Return what equal requests have in common, or None if this one's answer is left to chance."""
        if request.get("logits_processor") or request.get("stopping_criteria"):
            return None
        # Labels are scored and not sampled, but any reasoning before them is.
        may_reason = self._may_reason or request.get("reasoning_effort") or request.get("chat_template_kwargs")
        is_scored = request.get("labels") and not may_reason
        if not (is_scored or request.get("temperature") == 0 or fixed_seed(request.get("seed")) is not None):
            return None
        return json_digest(request) + media_digest(request.get("messages"))

    def put(self, key: bytes, result: Result) -> None:
        self._database.execute("REPLACE INTO results VALUES (?, ?)", (key, json.dumps(result)))

    def get(self, key: bytes) -> Result | None:
        found = self._database.execute("SELECT result FROM results WHERE key = ?", (key,)).fetchone()
        return dict(json.loads(found[0])) if found else None

    def close(self) -> None:
        self._database.close()


def repeated(result: Result, index: int) -> Result:
    """Return a result as the equal row at `index` gets it: with an id of its own, and all of its prompt cached."""
    if "error" in result:
        return result
    usage = result["usage"]
    details = usage["prompt_tokens_details"] | {"cached_tokens": usage["prompt_tokens"]}
    return result | {"id": f"{result['id']}-{index + 1}", "usage": usage | {"prompt_tokens_details": details}}
