"""Prefills the prompt of a recipe, as `chat` or the program would send it, and explains such a prompt."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llamakv.cache.manage.pins import PinTarget
from llamakv.cache.manage.recipes import PinRecipe
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.chat.context_window import ContextWindow
from llamakv.chat.files import listed
from llamakv.chat.prompts import FileOrder, PromptWriter
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Turn
from llamakv.engine.scheduler import Scheduler
from llamakv.engine.tuning import tuning_for
from llamakv.llamacpp.prompts import Prompt
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.request import Request
from llamakv.reuse.explain import Explanation, explain
from llamakv.reuse.preview import Preview
from llamakv.reuse.warm import EngineWarmContext, check_on_disk, run_alone, warm
from llamakv.settings import CacheSettings, ModelSettings, PromptSource, TemplateSettings

ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Opens a bar for a label and a number of tokens. It yields a function that takes how many of those are done."""


class WarmTask(NamedTuple):
    """One prompt to warm."""

    recipe: PinRecipe
    namespace: str
    pin: PinTarget | None = None

    @property
    def label(self) -> str:
        """What the user knows the prompt by."""
        origin, documents = self.recipe.origin, self.recipe.documents
        if origin and origin.patterns:
            return listed(list(map(str, origin.patterns)))
        if origin and origin.text_file:
            return str(origin.text_file).removeprefix(f"{origin.folder}{os.sep}")
        if documents:
            return listed([document.name or "piped text" for document in documents])
        return "system prompt" if self.recipe.as_chat() else "prompt"


@contextmanager
def loaded_for_warming(settings: ModelSettings, cache: CacheSettings) -> Iterator[Model]:
    """Load a model, and check that the disk takes entries. Elsewhere a disk that refuses is only a warning."""
    # No reply follows, and for speculative decoding a hybrid model would keep copies of its state.
    with closing(load_model(settings, replace(cache, drafts=False))) as model:
        model.store.transact(lambda transaction: None)
        yield model


def warm_tasks(
    model: Model, settings: ModelSettings, tasks: Sequence[WarmTask], progress_bar: ProgressBar
) -> list[CallStats]:
    """Store each task's prompt, in a context that grows to hold them all. Raise unless all are on disk in the end."""
    window = ContextWindow(model, settings)
    for task in tasks:
        recipe = task.recipe
        if recipe.is_chat and (window.may_grow or any(document.name for document in recipe.documents)):
            model.resize_context(window.size_before_question(_writer(model, recipe), recipe.documents))
        elif window.may_grow and len(recipe.tokens) >= model.context_tokens:
            model.resize_context(2 * len(recipe.tokens))
    step_seconds = tuning_for(is_offloaded=model.is_offloaded).step_seconds
    with closing(Scheduler(model, 1, step_seconds=step_seconds)) as scheduler:
        done = [warm_task(model, task, partial(run_alone, scheduler), progress_bar) for task in tasks]
    for task, (_, prompt) in zip(tasks, done, strict=True):
        check_on_disk(model, prompt, task.namespace)
    return [stats for stats, _ in done]


def warm_task(
    model: Model, task: WarmTask, run: Callable[[Request, Callable[[int], None]], CallStats], progress_bar: ProgressBar
) -> tuple[CallStats, Prompt]:
    """Store one task's prompt, and pin it if the task says so. `run` runs a request, and reports its progress."""
    recipe, branches = task.recipe, tuple[int, ...]()
    if recipe.is_chat:
        order = FileOrder(_writer(model, recipe), Turn("", documents=list(recipe.documents)), namespace=task.namespace)
        turn = order.ordered()
        recipe = replace(recipe, documents=tuple(turn.documents))
        preview = _preview(order.writer, recipe, turn, continued=True)
        branches = order.branches(turn.documents)
    else:
        prompt = recipe.tokens if recipe.prompt is None else recipe.prompt
        if recipe.prompt is None:
            recipe = replace(recipe, text_of_tokens=model.vocabulary.describe(as_tokens(recipe.tokens)))
        preview = Preview(model, prompt, recipe.template, recipe.tools, recipe.continued)
    source = PromptSource("files", task.label if recipe.documents else "")
    with progress_bar(task.label, len(preview.rendered.tokens)) as report:
        context = EngineWarmContext(model, lambda request: run(request, report), task.namespace, source, branches)
        return warm(preview, context, task.pin._replace(recipe=recipe) if task.pin else None), preview.rendered


def explain_turn(settings: ModelSettings, cache: CacheSettings, recipe: PinRecipe, turn: Turn) -> Explanation:
    """Load the model, and work out how much of this turn's prompt would be reused. Nothing is prefilled."""
    with closing(load_model(settings, cache)) as model:
        # Chat's context may grow this far. No context is made here, so memory is no limit.
        largest = max(model.context_tokens, model.trained_context)
        if settings.context_tokens is None and model.can_resize_context(largest):
            model.resize_context(largest)
        writer = _writer(model, recipe)
        if turn.documents:  # This raises as chat does, if they cannot fit.
            window = ContextWindow(model, replace(settings, context_tokens=model.context_tokens))
            window.size_before_question(writer, turn.documents)
        return explain(_preview(writer, recipe, FileOrder(writer, turn).ordered(), continued=False), model.identity())


def _writer(model: Model, recipe: PinRecipe) -> PromptWriter:
    return PromptWriter(model, recipe.template or TemplateSettings(), recipe.system, tools=Toolset.of(recipe.tools))


def _preview(writer: PromptWriter, recipe: PinRecipe, turn: Turn, *, continued: bool) -> Preview:
    """Return the prompt of `turn`. With `continued`, a question will follow its documents."""
    text = turn.text + DOCUMENT_SEPARATOR if continued and turn.text else turn.text
    messages = writer.messages(turn, text=text)
    if recipe.system and not (text or turn.images):
        return Preview(writer.model, messages[:-1], writer.template, recipe.tools)
    return Preview(writer.model, messages, writer.template, recipe.tools, continued=continued)
