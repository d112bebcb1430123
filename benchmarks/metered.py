"""Runs a `llamakv` command, and then reports on standard error what llama.cpp's own work took."""

import atexit
import json
import sys
import time


def main():
    spent = dict.fromkeys(("import", "load", "decode", "tokens"), 0)
    started = time.perf_counter()
    import llama_cpp

    spent["import"] = time.perf_counter() - started
    from llama_cpp import _internals

    def meter(owner, name, account, count_tokens=lambda *arguments: 0):
        work = getattr(owner, name)

        def metered(*arguments, **keywords):
            # Making a `Llama` makes a context too, which must count once.
            before, started = spent[account], time.perf_counter()
            result = work(*arguments, **keywords)
            spent[account] = before + time.perf_counter() - started
            spent["tokens"] += count_tokens(*arguments)
            return result

        setattr(owner, name, metered)

    meter(llama_cpp.Llama, "__init__", "load")
    meter(_internals.LlamaContext, "__init__", "load")
    meter(llama_cpp.llama_cpp, "llama_decode", "decode", lambda context, batch: batch.n_tokens)
    atexit.register(lambda: print(json.dumps(spent), file=sys.stderr))

    from llamakv.cli.main import main

    main()


if __name__ == "__main__":
    main()
