"""`llamakv.Engine`."""

import asyncio
import datetime
from collections.abc import Mapping
from typing import Any

from llama_cpp import Llama

from llamakv.api.bodies import parse_body
from llamakv.conversation.choosing import checked_template_settings
from llamakv.engine.responder import Responder, results_of
from llamakv.engine.scheduler import check_parallel
from llamakv.settings import SERVER_PARALLEL, ReasoningMode, TemplateSettings
from llamakv.wrapper.llama import CachedLlama, model_of, runner_of, wrap


class Engine:
    """Answers OpenAI chat and completion bodies, many at once, from any threads and tasks.

    Args:
        llm: It is wrapped with the default settings if it is not wrapped yet. The engine shares its weights and its
            cache, and has a context of its own, of the same size.
        parallel: How many requests decode at once. The others wait their turn.
        reasoning: "on" or "off" for models that think. "auto" leaves it to the chat template.
        chat_template_kwargs: Variables for the chat template. A request's own win over these.
        chat_template: Jinja in place of the model's own template.
        date: The day that the template takes for today.
        exact: Put `llm` in exact mode, as `wrap` does. Requests then decode one at a time.
    """

    def __init__(
        self,
        llm: Llama,
        parallel: int = SERVER_PARALLEL,
        *,
        reasoning: ReasoningMode = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        date: datetime.date | None = None,
        exact: bool = False,
    ) -> None:
        parallel = check_parallel(parallel)
        template = checked_template_settings(
            TemplateSettings(reasoning, chat_template_kwargs or {}, chat_template, date)
        )
        wrapped = llm if isinstance(llm, CachedLlama) and not exact else wrap(llm, exact=exact)
        runner_of(wrapped).probe_once()
        self._responder = Responder(wrapped, parallel, template)
        self._responder.start()
        model_of(wrapped).engine_template = template

    def create(self, /, **body: Any) -> Any:
        """The completion as a dict, or with `stream=True`, a generator of chunks. Closing that cancels the request.

        A body that cannot be met raises `LlamaKVError` here, before any chunk.
        """
        parsed = parse_body(body)
        answer = self._responder.answer(parsed)
        return answer.results() if parsed.stream else next(answer.results())

    async def acreate(self, /, **body: Any) -> Any:
        """As `create`, with an async generator for a stream. Cancelling the task cancels the request."""
        parsed = parse_body(body)
        answer = await asyncio.to_thread(self._responder.answer, parsed)
        return results_of(answer) if parsed.stream else [result async for result in results_of(answer)].pop()

    def close(self) -> None:
        """Free the engine's context. Requests that have not ended raise `LlamaKVError`. The `Llama` stays open."""
        self._responder.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
