"""Looking for a text in files. A tiny model's tokens are its bytes."""

import numpy as np


def forms_of(text):
    data = text.encode()
    spelled = b"\xff".join(bytes([byte]) for byte in data)
    return [data, spelled, *(np.array(list(data), kind).tobytes() for kind in ("<i4", "<i8"))]


def holders(folder, text):
    """The files below `folder` that hold the text, as UTF-8, as a spelling or as token ids."""
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return [
        str(path.relative_to(folder)) for path, data in files.items() if any(form in data for form in forms_of(text))
    ]
