"""Seeded random traffic through the engine, with every row of logits checked against one uncached decode."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

import llamakv
from llamakv.engine.scheduler import Scheduler
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.request import Done, Failed, Progress, Text
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.helpers.support import LogitSpy, cached, gap, plain
from tests.tiny import TEXT_TOKENS

CONTEXT_TOKENS = 768


@dataclass
class Sent:
    prompt: list
    max_tokens: int
    adapter: str | None
    spy: LogitSpy = field(default_factory=LogitSpy)
    text: str = ""
    is_prefilled: bool = False
    endings: list = field(default_factory=list)


@dataclass
class Traffic:
    worst_gap: float = 0.0
    seen: Counter = field(default_factory=Counter)


def run_traffic(path, *, seed, requests, llama=None, adapters=(), exact=False, **settings):
    rng, traffic = random.Random(seed), Traffic()
    llama = {"n_ctx": CONTEXT_TOKENS, "n_ubatch": rng.choice([64, 128, 512])} | (llama or {})
    with closing(cached(path, llama, exact=exact, **settings)) as llm:
        sent = _send(model_of(llm), rng, requests, [None, *adapters], traffic.seen)
    for adapter in {each.adapter for each in sent}:
        reference = plain(path, **llama | {"logits_all": True, "lora_path": adapter})
        with closing(llamakv.wrap(reference, ram_bytes=0, disk_bytes=0, exact=True) if exact else reference):
            for each in sent:
                if each.adapter == adapter:
                    traffic.worst_gap = max(traffic.worst_gap, _gap(reference, each, traffic.seen))
    return traffic


def _send(model, rng, count, adapters, seen):
    # A step that may take for ever makes the slices of prefill independent of the clock.
    scheduler = Scheduler(model, rng.choice([2, 4, 6]), step_seconds=rng.choice([None, 1e9]))
    sent, history = {}, [rng.choices(TEXT_TOKENS, k=rng.randint(60, 300)) for _ in range(2)]
    while len(sent) < count or scheduler.has_work:
        is_arriving = rng.random() < 0.03 or not scheduler.has_work
        for _ in range(rng.choice([1, 1, 2, 6]) if is_arriving and len(sent) < count else 0):
            prompt = _next_prompt(rng, history)
            each = Sent(prompt, rng.choice([0, 1, 5, 30, 300, 700]), rng.choice([None, None, *adapters]))
            body = {"prompt": prompt, "max_tokens": each.max_tokens, "logits_processor": [each.spy], "seed": len(sent)}
            body["adapters"] = {each.adapter: 1.0} if each.adapter else {}
            if rng.random() < 0.5:  # The reply to an earlier request with this seed and prompt makes good drafts.
                body["seed"], body["temperature"] = 0, rng.choice([0, 0.8])
            (request,) = prepare(model, parse_body(body), TemplateSettings()).requests
            if not body["seed"]:  # A repeatable request would take no drafts from the history.
                request = replace(request, is_repeatable=False, staging=None)
            sent[request] = each
            scheduler.add(request)
            history.append(prompt)
        for request, event in scheduler.step():
            each = sent[request]
            assert not each.endings, "an event came after the last"
            assert not isinstance(event, Failed), event
            if isinstance(event, Text):
                each.text += event.text
            elif isinstance(event, Progress):
                each.is_prefilled = event.done == event.total
                if not each.is_prefilled and rng.random() < 0.05:
                    scheduler.cancel(request)
            elif isinstance(event, Done):
                each.endings.append(event)
                history.append(each.prompt + list(each.text.encode()))
                seen[event.finish_reason if each.is_prefilled else "cancelled before its reply"] += 1
                seen.update(live=event.stats.live_tokens, stored=event.stats.ram_tokens + event.stats.disk_tokens)
                seen.update(accepted=event.stats.accepted_draft_tokens, rejected=event.stats.rejected_draft_tokens)
        if rng.random() < 0.004 and (unfinished := [request for request, each in sent.items() if not each.endings]):
            scheduler.cancel(rng.choice(unfinished))
    scheduler.close()
    return list(sent.values())


def _next_prompt(rng, history):
    base = rng.choice(history[-6:] if rng.random() < 0.7 else history)
    kept = rng.choice([0, rng.randrange(len(base)), len(base), len(base), max(1, len(base) - rng.randint(1, 20))])
    prompt = base[:kept] + rng.choices(TEXT_TOKENS, k=rng.choice([0, 1, 12, 90, 300]) or int(not kept))
    return prompt[: rng.choice([200, 600, CONTEXT_TOKENS - 1])]


def _gap(reference, sent, seen):
    (done,) = sent.endings
    if done.finish_reason == "length":
        assert len(sent.text) == min(sent.max_tokens, CONTEXT_TOKENS - len(sent.prompt))
    assert len(sent.spy.seen) == len(sent.text) == done.stats.completion_tokens
    if not sent.text:
        return 0.0
    reference.reset()
    reference.eval(sent.prompt + list(sent.text.encode())[:-1])
    seen["rows of logits"] += len(sent.text)
    return gap(np.array(sent.spy.seen), reference.scores[len(sent.prompt) - 1 : reference.n_tokens])
