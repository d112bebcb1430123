"""The remote: a folder or a bucket through which several machines share prefixes. docs/format.md has its layout.

It is no third tier. A prompt that misses has its blocks copied into the local store, and then hits there as usual.

- `bucket.py` reads and writes objects, and is the only module that sees them encrypted.
- `objects.py` names the objects of a prefix, and turns the store's entries into objects and back.
- `fetch.py` fetches a prefix for as long as that is quicker than prefill.
- `link.py` is one model's use of a remote: it starts fetches, uploads in the background, and reports faults.
- `pins.py` pushes, pulls, lists and removes pins.
"""
