"""Brings pins up to date: after an edit of their files, on a new day, or under a new llama.cpp.

Each pinned prompt is read, rendered and warmed again, so only what has changed is prefilled. It then takes the place of
its old version in the pin. A prompt whose recipe has no text is computed again from its tokens.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from llamakv.cache.manage.pins import PinTarget
from llamakv.cache.manage.recipes import PinnedPrompt, PinOrigin, PinRecipe
from llamakv.cache.prefix.identity import FLASH_ATTENTION, REVISION, Identity
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import unpacked
from llamakv.chat.start import with_absolute_paths
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.llamacpp.revision import llama_cpp_revision
from llamakv.model import Model
from llamakv.request import IdleWork, Request
from llamakv.settings import CacheSettings, ModelSettings
from llamakv.warming.files import read_again
from llamakv.warming.pinned import settings_for
from llamakv.warming.prompts import ProgressBar, WarmTask, loaded_for_warming, warm_task, warm_tasks

# KV can be computed again across these, since they follow from the llama.cpp in use.
_OF_THE_BUILD = {REVISION, FLASH_ATTENTION, "memory", "grid"}


class Refreshed(NamedTuple):
    """How bringing one prompt up to date has ended: with its statistics, or with a problem."""

    pin: str | None
    label: str
    stats: CallStats | None = None
    problem: str | None = None
    has_text: bool = True


def described(refreshed: Refreshed) -> str:
    """Return the line that says how a prompt has fared."""
    subject = f"{refreshed.pin} ({refreshed.label})" if refreshed.pin else refreshed.label
    if (stats := refreshed.stats) is None:
        return f"{subject} was left as it is: {refreshed.problem}"
    computed = stats.prompt_tokens - stats.cached_tokens
    if not refreshed.has_text:
        ending = "it has only its tokens, so to follow any files, warm it again from them"
        return f"{refreshed.pin}: {stats.prompt_tokens:,} tokens, {computed:,} computed; {ending}"
    return f"{subject}: {stats.prompt_tokens:,} tokens, " + (f"{computed:,} computed" if computed else "up to date")


@dataclass(frozen=True)
class Refresher:
    """Refreshes pinned prompts, each on a model that it loads for that. The `given` flags win over a pin's own."""

    cache: CacheSettings
    flags: ModelSettings
    given: Collection[str]
    progress_bar: ProgressBar

    def refresh(self, prompts: Iterable[PinnedPrompt]) -> Iterator[Refreshed]:
        """Yield how each prompt has fared. A problem with one leaves that as it was, and the others go on."""
        for prompt in prompts:
            label = WarmTask(prompt.recipe, "").label
            try:
                yield Refreshed(prompt.pin, label, self._refresh(prompt), has_text=prompt.recipe.has_text)
            except (LlamaKVError, OSError) as error:
                yield Refreshed(prompt.pin, label, problem=str(error))

    def _refresh(self, prompt: PinnedPrompt) -> CallStats:
        as_it_is = CallStats(prompt.token_count, prompt.token_count)
        is_usable = prompt.is_whole and prompt.identity.settings.get(REVISION) == llama_cpp_revision()
        if is_usable and not prompt.recipe.has_text:
            return as_it_is
        task = _task_for(prompt)
        origin = prompt.recipe.origin
        settings = settings_for(prompt, self.flags, self.given)
        settings = with_absolute_paths(settings)
        with loaded_for_warming(settings, self.cache) as model:
            differences = _differences(model, prompt.identity)
            is_remembered = origin is not None and origin.has_all_settings
            is_same_file = origin is not None and origin.model.path == settings.path
            if "weights" in differences and not (is_remembered and is_same_file):
                name = model.identities.name
                raise LlamaKVError(
                    f"it was made with other weights than {name}; give its {prompt.identity.name} with -m"
                )
            if differences and not is_remembered:
                if is_usable and task.recipe == prompt.recipe:
                    return as_it_is
                if is_usable or "adapters" in differences:
                    fix = "give the same flags, or warm it again as it was made"
                    raise LlamaKVError(f"it was made with other settings ({', '.join(differences)}); {fix}")
            origin = replace(origin or PinOrigin(settings, has_all_settings=False), model=settings)
            template = settings.template if task.recipe.template else None
            task = task._replace(recipe=replace(task.recipe, origin=origin, template=template))
            (stats,) = warm_tasks(model, settings, [task], self.progress_bar)
            return stats


def refresh_when_idle(model: Model, loop: EngineLoop, prompts: Iterable[PinnedPrompt]) -> Iterator[Refreshed]:
    """Refresh those of the prompts that are this model's, as idle work of its engine.

    Raise `UnavailableError` if the model is unloaded meanwhile.
    """

    def run(request: Request, report: Callable[[int], None]) -> CallStats:
        while loop.wait_for_pause():
            if stats := loop.run_idle_work(replace(request, idle=IdleWork(removals_seen=removals_seen))):
                return stats
        raise UnavailableError("the model was unloaded")

    for prompt in prompts:
        label = WarmTask(prompt.recipe, "").label
        try:
            with model.in_use():
                model.store.notice_removals()
                removals_seen = model.store.removals_seen
                is_usable = prompt.is_whole and prompt.identity.settings.get(REVISION) == llama_cpp_revision()
                if _differences(model, prompt.identity) or (is_usable and not prompt.recipe.has_text):
                    continue
                stats, _ = warm_task(model, _task_for(prompt), run, lambda *_: nullcontext(lambda done: None))
            yield Refreshed(prompt.pin, label, stats)
        except UnavailableError:
            raise
        except (LlamaKVError, OSError) as error:
            yield Refreshed(prompt.pin, label, problem=str(error))


def _task_for(prompt: PinnedPrompt) -> WarmTask:
    """Return the task that warms a pinned prompt as its files are now, and puts that in its place."""
    recipe: PinRecipe = read_again(prompt.recipe)
    tokens = unpacked(prompt.packed_tokens)
    if not (recipe.has_text or recipe.tokens):
        if not prompt.is_whole or tokens.min() < 0:
            cause = "it has images or audio" if prompt.is_whole else "part of it is missing"
            raise LlamaKVError(f"{cause}, and it does not remember its text; warm it again as it was made, or unpin it")
        recipe = replace(recipe, tokens=tuple(tokens.tolist()))
    target = PinTarget(prompt.pin, in_place_of=prompt.chain)
    return WarmTask(recipe, str(prompt.identity.settings.get("namespace", "")), target)


def _differences(model: Model, pinned: Identity) -> list[str]:
    """Return the settings in which a model differs from a pin's, apart from those that a new llama.cpp changes."""
    own = model.identity(namespace=str(pinned.settings.get("namespace", "")))
    if own is None:
        raise LlamaKVError(f"{model.name} runs uncached")
    ignored = _OF_THE_BUILD | ({"exact"} if "exact" in own.settings and "exact" in pinned.settings else set())
    return [name for name in own.differences(pinned) if name not in ignored]
