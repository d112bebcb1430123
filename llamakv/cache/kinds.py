"""The kinds of entry that share the store, and the rules for each. A kind is the first part of a key."""

from llamakv.cache.store.entry import KindRules

MODEL = "model"
"""The description of one identity. It is the parent of that identity's first segments."""
FILE = "file"
"""A remembered hash of model files, or the verdict of a self-test."""
SEGMENT = "segment"
"""The KV of a token range, keyed by the tokens up to and including the one where a lookup enters it."""
BLOCK = "cell"
"""The KV of a grid block in one piece, keyed by the tokens up to its end. It is no cell in llama.cpp's sense."""
COPY = "copy"
"""A pinned range that only exports read, kept where the segment that lookups use also holds other prompts' text."""
CHECKPOINT = "checkpoint"
"""The recurrent part of a hybrid model's state."""
SNAPSHOT = "snapshot"
"""All of a sequence's state, for memory that cannot be cut into ranges."""
MARK = "mark"
"""A note that a prompt ends in a segment that another source stored, so that removing that source spares the prompt."""
RECIPE = "recipe"
"""How a pinned prompt was made: its text, its files and its model."""
ENCODING = "encoding"
"""A projector's output for one image or audio chunk."""
STATE = "state"
"""A whole `LlamaState`, in a state cache such as `LlamaDiskCache`."""
RESULT = "result"
"""A completion or an embedding, kept for replay."""
RECENT = "recent"
"""The keys of an identity's latest segments, whose tokens are the history for drafts."""
VALUE = "value"
"""What a user put in a `ResultCache`."""
TEXT = "text"
"""The text that was extracted from a document, such as a PDF."""

RANGES = (SEGMENT, BLOCK, COPY)
"""The kinds that hold a range of tokens."""
CHECKPOINTS = (CHECKPOINT, SNAPSHOT)
BESIDES_PREFIXES = (RESULT, VALUE, STATE, ENCODING, TEXT)
"""The kinds that `ls` only sums up, since they are no part of a prefix."""
BOOKKEEPING = (MODEL, FILE, MARK, RECIPE)
"""The kinds that only serve other entries, and that reports do not count."""
RULES = {
    CHECKPOINT: KindRules(max_share=0.5),
    STATE: KindRules(plain_lru=True),
    VALUE: KindRules(plain_lru=True),
    RESULT: KindRules(max_share=0.25, plain_lru=True),
    TEXT: KindRules(max_share=0.25, plain_lru=True),
    RECENT: KindRules(plain_lru=True),
    RECIPE: KindRules(only_while_pinned=True),
}
