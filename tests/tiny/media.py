"""Images and sounds as data URIs."""

import base64
import io
import math
import struct
import wave
import zlib

_SAMPLES_PER_SECOND = 16_000


def _data_uri(media_type, content):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def image_uri(rgb, size=(32, 32)):
    """A PNG of one colour. `size` is width and height."""
    width, height = size
    header = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)  # 8 bits per channel, RGB
    unfiltered_row = b"\0" + bytes(rgb) * width
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(unfiltered_row * height), b"IEND": b""}
    return _data_uri("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(_png_chunk(*chunk) for chunk in chunks.items()))


def audio_uri(frequency, seconds=1.0):
    """A WAV of one tone, in hertz."""
    step = 2 * math.pi * frequency / _SAMPLES_PER_SECOND
    samples = [round(20_000 * math.sin(step * n)) for n in range(round(seconds * _SAMPLES_PER_SECOND))]
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(_SAMPLES_PER_SECOND)
        sound.writeframes(struct.pack(f"={len(samples)}h", *samples))
    return _data_uri("audio/wav", content.getvalue())
