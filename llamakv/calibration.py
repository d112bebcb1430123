"""Chooses how coarsely a model's KV is packed, by measuring its loss. The directory remembers that."""

import bisect
import functools
import logging
from contextlib import closing, suppress
from dataclasses import replace
from importlib.resources import files

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.manage.recipes import PinnedPrompt, prompts_of
from llamakv.cache.manage.stats import current_pins
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.packer import (
    DECIDING_SETTINGS,
    Calibration,
    Packer,
    calibrated_packer,
    known_packer,
    remember,
)
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.cache.store.layout import read_settings
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError
from llamakv.hub.resolve import model_named
from llamakv.llamacpp.context import SlotRequest
from llamakv.llamacpp.packing_loss import LossProbe
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.settings import KV_TYPES, CacheSettings, ModelSettings

STEPS = (0.025, 0.035, 0.05, 0.06, 0.07, 0.085, 0.1, 0.12, 0.14, 0.17, 0.2, 0.24, 0.28, 0.34, 0.4)
"""The geometric means of the steps of K and V to choose from. Bisection finds one of 15 in four trials."""
_MOST_SKEW = 2
_ALWAYS_ALLOWED_LOSS = 0.002
_TIMES_BATCHING_LOSS = 2
_STORED_TOKENS = 384
# This many tokens go on with the text, and as many more repeat the prompt, which takes precise attention.
_NEW_TOKENS = 64
_CONTEXT_TOKENS = 768

# The commands show what this logger says, and a program does not unless it asks.
_progress = logging.getLogger("llamakv.devices")


def packer_for(store: Store, prompt: PinnedPrompt, model: ModelSettings | None = None) -> Packer:
    """Return the packer of a pinned prompt. If its model has not been calibrated, load it and do that.

    The model is the one that `model` names, or else the one that the pin remembers, or else one of that name on this
    machine. Raise LlamaKVError if it is needed and not found, or has other weights.
    """
    return _packer_of(store, prompt.identity, model or _remembered_model(prompt))


def calibrate_directory(store: Store, model: ModelSettings | None = None) -> list[Packer]:
    """Calibrate `model`, and every model that has entries in a directory. One that cannot be loaded packs nothing."""
    identities = [Identity.stored(store, key) for key in sorted(store.stored_keys(kinds.MODEL))]
    prompts = [prompt for pin in current_pins(store).values() for prompt in prompts_of(store, pin)]
    remembered = {prompt.identity.key: _remembered_model(prompt) for prompt in prompts}
    packers = []
    given = None
    if model:
        with closing(_load(store, model)) as loaded:
            given = _identity_of(loaded)
            packers.append(known_packer(read_settings(store.layout), given) or _calibrated(store, loaded, given))
    for identity in identities:
        if identity is None or identity.has_scores:
            continue
        is_given = given is not None and "weights" not in given.differences(identity)
        try:
            packers.append(_packer_of(store, identity, model if is_given else remembered.get(identity.key)))
        except LlamaKVError as error:
            packers.append(Packer(identity, obstacle=str(error)))
    return list({packer.description: packer for packer in packers}.values())


def calibrate(model: Model) -> Calibration:
    """Find the coarsest step whose loss is allowed. If there is none, the result has the finest and its loss."""
    text = files("llamakv").joinpath("calibration.txt").read_bytes()
    tokens = as_tokens(model.llm.tokenize(text))
    repeated = tokens[_STORED_TOKENS // 4 :][:_NEW_TOKENS]
    following = np.concatenate([tokens[_STORED_TOKENS:][:_NEW_TOKENS], repeated])
    with closing(model.new_context(SlotRequest(1))) as context:
        context.use_adapters(model.adapters)
        probe = LossProbe(context, tokens[:_STORED_TOKENS], following)
        allowed = max(_ALWAYS_ALLOWED_LOSS, _TIMES_BATCHING_LOSS * probe.batching_loss())
        skew = _skew(probe)
        trial = functools.cache(lambda step: probe.try_steps(step * skew, step / skew))
        passing = bisect.bisect_left(STEPS, True, key=lambda step: not trial(step).loss <= allowed)
        step = STEPS[max(0, passing - 1)]
        return Calibration(step * skew, step / skew, trial(step).ratio, trial(step).loss, allowed)


def _skew(probe: LossProbe) -> float:
    """Return the factor by which K's step is to be coarser than the mean step, and V's finer.

    Some models suffer far more from rounding K, and others from rounding V. A loss grows with the square of its step,
    and for a given size the sum of the two is least when they are equal.
    """
    key_loss = probe.try_steps(STEPS[-1], STEPS[0]).loss
    value_loss = probe.try_steps(STEPS[0], STEPS[-1]).loss
    if not (key_loss > 0 and value_loss > 0):
        return 1.0
    return float(np.clip((value_loss / key_loss) ** 0.25, 1 / _MOST_SKEW, _MOST_SKEW))


def _remembered_model(prompt: PinnedPrompt) -> ModelSettings | None:
    """Return the model that a pinned prompt was made with, unless its file has gone."""
    origin = prompt.recipe.origin
    if origin is None or (origin.model.path and not origin.model.path.exists()):
        return None
    return origin.model


def _packer_of(store: Store, identity: Identity, settings: ModelSettings | None) -> Packer:
    if packer := known_packer(read_settings(store.layout), identity):
        return packer
    settings = settings or model_named(identity.name)
    if settings is None:
        raise LlamaKVError(f"the loss of packing must be measured on {identity.name} first; give that model with -m")
    key_type, value_type = (identity.settings.get(name) for name in ("key type", "value type"))
    if key_type in KV_TYPES and value_type in KV_TYPES:
        settings = replace(settings, key_type=str(key_type), value_type=str(value_type))
    with closing(_load(store, settings)) as model:
        own = _identity_of(model)
        if differences := [name for name in own.differences(identity) if name in DECIDING_SETTINGS]:
            problem = f"{own.name} differs from the {identity.name} of these entries in its {differences[-1]}"
            raise LlamaKVError(f"{problem}; give that model with -m")
        return _calibrated(store, model, identity)


def _load(store: Store, settings: ModelSettings) -> Model:
    """Load a model with no more than calibration needs."""
    settings = replace(settings, context_tokens=_CONTEXT_TOKENS, exact=False, projector=None, finds_projector=False)
    cache = CacheSettings(store.layout.root, ram_bytes=0, read_only=not store.writes_disk)
    return load_model(settings, cache, needs_chat_template=False, owns_log=False)


def _identity_of(model: Model) -> Identity:
    identity = model.identity()
    if identity is None:
        raise LlamaKVError(f"{model.name} runs uncached, so it has nothing to pack")
    return identity


def _calibrated(store: Store, model: Model, identity: Identity) -> Packer:
    _progress.info("measuring the loss of packing on %s, which is done once", model.identities.name)
    calibration = calibrate(model)
    if store.writes_disk:
        with suppress(OSError):  # It is then measured again next time.
            store.transact(lambda transaction: remember(transaction, identity, calibration))
    return calibrated_packer(identity, calibration)
