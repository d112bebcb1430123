"""Sixteen clients send mixed requests, bad ones too, and some leave early. `--long` sends 2,000."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llama_cpp import LogitsProcessorList

from tests.helpers.serving import serving
from tests.helpers.support import chat_messages, plain, random_text
from tests.protocols.test_clients import events_of

REPLY_TOKENS = 6
# Rounding differs between batches, so only replies whose every token wins by this much have one right text.
MARGIN = 0.05


def settled_cases(path, count):
    reference, cases, seed = plain(path), [], 0
    while len(cases) < count:
        seed, margins = seed + 1, []

        def watch(input_ids, logits, margins=margins):
            margins.append(np.diff(np.sort(logits)[-2:])[0])
            return logits

        system, question = random_text(seed % 6, 100 + 90 * (seed % 6)), random_text(seed + 10, 20)
        reference.reset()
        body = {"max_tokens": REPLY_TOKENS, "temperature": 0, "logits_processor": LogitsProcessorList([watch])}
        reply = reference.create_chat_completion(chat_messages(system, question), **body)["choices"][0]["message"]
        if min(margins) > MARGIN:
            cases.append((system, question, reply["content"]))
    return cases


def text_in(route, results):
    if route == "chat/completions":
        return "".join((c.get("message") or c["delta"]).get("content", "") for each in results for c in each["choices"])
    if route == "messages":
        blocks = (block for each in results for block in each.get("content") or [each.get("delta", {})])
        return "".join(block.get("text", "") for block in blocks)
    return results[-1].get("response", results[-1])["output"][0]["content"][0]["text"]


def send(server, cases, number):
    rng = random.Random(number)
    (system, question, expected), stream = rng.choice(cases), rng.random() < 0.5
    route, body = rng.choice(
        [
            ("chat/completions", {"messages": chat_messages(system, question), "repeat_penalty": 1}),
            ("messages", {"system": system, "messages": [{"role": "user", "content": question}]}),
            ("responses", {"instructions": system, "input": question}),
        ]
    )
    body |= {"max_tokens": REPLY_TOKENS, "temperature": 0, "stream": stream}
    body |= {"cache_salt": f"salt {number}"} if rng.random() < 0.05 else {}
    url, headers, kind = f"{server.url}/{route}", {"x-api-key": rng.choice("ab")}, rng.random()
    if kind < 0.1:
        bad = [json.dumps(body)[:-9], json.dumps(body | {"top_k": "x"}), json.dumps(body).replace(question, "x" * 9000)]
        assert server.http.post(url, content=rng.choice(bad), headers=headers).status_code == 400
    elif kind < 0.2:
        with server.http.stream(
            "POST", url, json=body | {"stream": True, "max_tokens": 999}, headers=headers
        ) as leaving:
            assert leaving.status_code == 200
    elif kind < 0.25:
        server.http.post(f"{server.url}/embeddings", json={"input": question}, headers=headers).raise_for_status()
        server.http.get(f"{server.root}/metrics", headers=headers).raise_for_status()
    else:
        response = server.http.post(url, json=body, headers=headers).raise_for_status()
        assert text_in(route, events_of(response) if stream else [response.json()]) == expected


def test_no_500_no_wrong_reply_and_flat_memory(models, tmp_path, long_mode):
    cases, resident = settled_cases(models["dense"], 48 if long_mode else 12), []
    flags = ["--api-key", "a", "--api-key", "b", "--embeddings", "--ram", "8MB", "--disk", "32MB", "-c", 4096]
    with serving(tmp_path, "-m", models["dense"], "-t", 1, *flags) as server, ThreadPoolExecutor(16) as clients:
        for part in np.array_split(range(2000 if long_mode else 96), 4):
            list(clients.map(lambda number: send(server, cases, number), part.tolist()))
            resident.append(
                int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
            )
        server.stop()
    print("resident MB after each quarter:", [round(size / 1024) for size in resident])
    assert not re.search(r" 500 in ", server.log.read_text())
    assert not long_mode or resident[-1] < 1.05 * resident[1]
