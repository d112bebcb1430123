"""The kinds of entry that share the store, and the rules for each."""

from llamakv.cache.store.entry import KindRules

MODEL = "model"
"""Describes one identity. It is the parent of that identity's first segments."""
FILE = "file"
"""Remembers a hash of model files, or the verdict of a self-test."""
SEGMENT = "segment"
"""The KV of a token range, keyed by the tokens up to and including the one where a lookup enters it."""
BLOCK = "cell"
"""The KV of a grid block in one piece, keyed by the tokens up to its end."""
COPY = "copy"
"""A pinned range that only exports read, kept where the segment that lookups use also holds other prompts' text."""
CHECKPOINT = "checkpoint"
"""The recurrent part of a hybrid model's state."""
SNAPSHOT = "snapshot"
"""All of a sequence's state, for memory that cannot be cut into ranges."""
MARK = "mark"
"""Says that a prompt ends in a segment that another source stored, so that removing that source spares the prompt."""
ENCODING = "encoding"
STATE = "state"
RESULT = "result"
"""A completion or an embedding, kept for replay."""
RECENT = "recent"
"""The keys of an identity's latest segments, whose tokens are the history for drafts."""
VALUE = "value"
"""What a user put in a `ResultCache`."""

RANGES = (SEGMENT, BLOCK, COPY)
CHECKPOINTS = (CHECKPOINT, SNAPSHOT)
BESIDES_PREFIXES = (RESULT, VALUE, STATE, ENCODING)
BOOKKEEPING = (MODEL, FILE, MARK)
RULES = {
    CHECKPOINT: KindRules(max_share=0.5),
    STATE: KindRules(plain_lru=True),
    VALUE: KindRules(plain_lru=True),
    RESULT: KindRules(max_share=0.25, plain_lru=True),
    RECENT: KindRules(plain_lru=True),
}
