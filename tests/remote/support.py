from contextlib import closing

import llamakv
from tests.helpers.support import assert_right, cached, plain, random_tokens, tolerance

DOCUMENT = random_tokens(0, 700)
QUESTION = random_tokens(1, 12)
FAMILIES = ["dense", "swa", "qwen35", "lfm2", "mamba"]


def pushed(path, url, name="handbook", prompt=DOCUMENT, llama=None, **settings):
    """Pin a prompt in the usual directory, and push it."""
    with closing(cached(path, llama, **settings)) as llm:
        llm.kv.warm(prompt, pin=name)
    return llamakv.Remote(url).push(name)


def ask_elsewhere(path, url, cache_dir, prompt=DOCUMENT + QUESTION, llama=None, **settings):
    """Answer a prompt as another machine would, check its logits, and return its statistics."""
    with closing(cached(path, llama, cache_dir=cache_dir, remote=url, **settings)) as llm:
        with closing(plain(path, **llama or {})) as reference:
            assert_right(llm, reference, prompt, tolerance(path.stem))
        stats = llm.kv.last
        assert llm.kv.verify().problems == []
    return stats


def objects_in(folder, area="*"):
    return sorted(path for path in folder.glob(f"v1/{area}/**/*") if path.is_file())
