"""Compiling regular expressions that hold a part of a request."""

import regex

from llamakv.llama.memos import memoized, namespace_digest


@memoized(1024)
def compiled(source: str, flags: int = regex.DOTALL) -> regex.Pattern[str]:
    # `regex` has a cache for the whole process, in which this comment keeps namespaces apart. That cache is not turned
    # off, since `regex` then keeps the text of every pattern for good.
    return regex.compile(f"(?#{namespace_digest()}){source}", flags)
