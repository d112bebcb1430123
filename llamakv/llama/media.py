"""Images and audio.

A stock multimodal handler clears the context and decodes its chunks one by one. Here it runs against stand-ins
that only note the chunks, so that the cache can decide which of them need decoding, and which need encoding.
"""

import copy
import ctypes
import hashlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import llama_cpp
import numpy as np
from llama_cpp import Llama, llama_chat_format

from llamakv.errors import LlamaKVError, ProjectorError
from llamakv.llama.fingerprint import Fingerprint
from llamakv.llama.log import logged_errors, printable_log
from llamakv.llama.prompts import Arguments, MediaPrompt, Prompt, check_length, first_call, stand_in_for
from llamakv.llama.revision import llama_cpp_revision
from llamakv.prefix import kinds
from llamakv.prefix.tokens import NO_TOKENS, as_tokens, media_tokens
from llamakv.store.ram import allocate
from llamakv.store.record import Entry, Payload, Record, make_key
from llamakv.store.store import Store

_STOCK_HANDLERS = (llama_chat_format.Llava15ChatHandler, llama_chat_format.MTMDChatHandler)
_FLOAT_BYTES = 4


def _quiet_projector_log() -> None:
    """mtmd has a log of its own, which prints each prompt. This makes it obey `verbose` as llama.cpp's does."""
    from llama_cpp import mtmd_cpp

    mtmd_cpp.mtmd_helper_log_set(printable_log, ctypes.c_void_p(0))


def has_stock_media_handler(llm: Llama) -> bool:
    """A handler with a `__call__` of its own could decode in ways that the stand-ins do not see."""
    handler = llm.chat_handler
    return isinstance(handler, _STOCK_HANDLERS) and type(handler).__call__.__module__ == llama_chat_format.__name__


class Projector:
    """A handler's loaded projector, with the store as the cache of its output."""

    def __init__(self, llm: Llama, store: Store, params: llama_cpp.llama_context_params) -> None:
        self.handler = cast(Any, llm.chat_handler)
        _quiet_projector_log()
        try:
            with logged_errors() as reason:
                self.handler._init_mtmd_context(llm)
        except ValueError as error:
            path = self.handler.clip_model_path
            raise ProjectorError(
                f"{path} is no vision projector for this model{reason}; give the mmproj file made for it"
            ) from error
        self.mtmd = self.handler._mtmd_cpp
        self.context = self.handler.mtmd_ctx
        self.store = store
        self.batch_tokens = int(params.n_batch)
        self.micro_batch_tokens = int(params.n_ubatch)
        self.chunks: weakref.WeakValueDictionary[str, _Chunk] = weakref.WeakValueDictionary()
        """A chunk holds its pixels, so the prompts that have one image share it."""
        self._encoder_lock = threading.Lock()
        self._width = llama_cpp.llama_model_n_embd_inp(llm.model)
        # The stock handlers leave preprocessing to the projector's own header.
        content = Fingerprint(Path(self.handler.clip_model_path), store).value()
        self.identity = f"{content} {llama_cpp_revision()} {llm.context_params.flash_attn_type}"

    def serves(self, llm: Llama, store: Store) -> bool:
        is_loaded = self.handler.mtmd_ctx == self.context
        return bool(is_loaded) and llm.chat_handler is self.handler and store is self.store

    def encode(self, chunk: Any, key: str, *, is_private: bool) -> Payload:
        size = self.mtmd.mtmd_input_chunk_get_n_tokens(chunk) * self._width * _FLOAT_BYTES
        with self._encoder_lock:
            stored = self.store.get(key)
            if stored is not None and len(stored) == size:
                if not is_private:
                    self.store.touch([key])
                return stored
            if self.mtmd.mtmd_encode_chunk(self.context, chunk):
                raise RuntimeError("the projector could not encode an image or audio clip")
            encoding = allocate(size)
            target = np.frombuffer(encoding, np.uint8).ctypes.data
            ctypes.memmove(target, self.mtmd.mtmd_get_output_embd(self.context), size)
            if not is_private:
                self.store.put(Entry(Record(key), encoding))
            return encoding

    def run_handler(
        self, llm: Llama, arguments: Arguments, context_tokens: int, create_completion: Callable[..., Any]
    ) -> Any:
        """Call the chat handler, which decodes nothing and gives `create_completion` a `MediaPrompt`."""
        notes = _ChunkNotes(llm, self, context_tokens, create_completion)
        try:
            return notes.llama.chat_handler(llama=notes.llama, **arguments)
        finally:
            # The stand-ins refer to each other, and that cycle must not keep the model or the chunks alive.
            vars(notes).clear()

    def read_media(self, llm: Llama, url: str) -> Prompt:
        """One image or audio clip, with the tokens that the projector puts around it."""
        notes = _ChunkNotes(llm, self, sys.maxsize, lambda: None)
        handler, marker = notes.llama.chat_handler, self.mtmd.mtmd_default_marker().decode()
        handler.CHAT_FORMAT, handler._get_chat_template = marker, lambda llama: marker
        notes.begins_text = False
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

        def run(stop: Callable[..., Any]) -> None:
            notes.llama.create_completion = stop
            handler(llama=notes.llama, messages=messages)

        try:
            first_call(run, "prompt")
            return notes.prompt
        finally:
            vars(notes).clear()

    def template_source(self, llm: Llama) -> str:
        if not isinstance(self.handler, llama_chat_format.MTMDChatHandler):
            return str(self.handler.CHAT_FORMAT)
        try:
            return self.handler._get_chat_template(llm)
        except ValueError as error:
            raise LlamaKVError("the model has no chat template; give one with --chat-template-file") from error


class _Chunk:
    def __init__(self, projector: Projector, chunk: Any, key: str) -> None:
        mtmd = projector.mtmd
        self.cells = int(mtmd.mtmd_input_chunk_get_n_tokens(chunk))
        positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        # A non-causal chunk attends to the rest of its micro-batch, so its KV depends on how it is split.
        is_non_causal = mtmd.mtmd_decode_use_non_causal(projector.context, chunk)
        self._batch_tokens = projector.micro_batch_tokens if is_non_causal else projector.batch_tokens
        self.tokens = media_tokens(f"{key} {min(self._batch_tokens, self.cells) if is_non_causal else 0}", positions)
        self._projector = projector
        self._key = key
        self._chunk = mtmd.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk)

    def encode(self, namespace: str = "", *, is_private: bool) -> Payload:
        key = make_key(kinds.ENCODING, f"{self._key} {namespace}".encode()) if namespace else self._key
        return self._projector.encode(self._chunk, key, is_private=is_private)

    def decode(self, encoding: Payload, context: llama_cpp.llama_context_p, sequence: int, position: int) -> None:
        projector = self._projector
        failed = projector.mtmd.mtmd_helper_decode_image_chunk(
            projector.context,
            context,
            self._chunk,
            np.frombuffer(encoding, np.float32).ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            position,
            sequence,
            self._batch_tokens,
            ctypes.byref(llama_cpp.llama_pos()),
            projector.mtmd.mtmd_helper_post_decode_callback(),
            None,
        )
        if failed:
            raise LlamaKVError(f"llama.cpp could not decode an image or audio clip (code {failed}); raise n_ctx")


class _ChunkNotes:
    """The stand-ins for one chat call."""

    def __init__(
        self, llm: Llama, projector: Projector, context_tokens: int, create_completion: Callable[..., Any]
    ) -> None:
        self._check_length = partial(check_length, llm, context_tokens=context_tokens)
        self._projector = projector
        self._create_completion = create_completion
        self.prompt = Prompt(NO_TOKENS)
        self.begins_text = True
        self._chunks_seen: Counter[bytes] = Counter()
        handler = copy.copy(projector.handler)
        handler._create_bitmap_from_bytes = self._read_bitmap
        handler._mtmd_cpp = stand_in_for(
            projector.mtmd, mtmd_tokenize=self._tokenize, mtmd_helper_eval_chunk_single=self._note_media
        )
        self.llama = stand_in_for(
            llm,
            chat_handler=handler,
            n_tokens=0,
            n_ctx=lambda: 2**31,  # The whole prompt is checked once it is known.
            input_ids=np.zeros(0, np.intc),
            reset=lambda: None,
            _ctx=SimpleNamespace(kv_cache_clear=lambda: None, ctx=None),
            eval=self._note_text,
            create_completion=self._complete,
        )

    def _read_bitmap(self, content: bytes) -> Any:
        """The stock method points the whole process's output at the null device, which threads can make lasting."""
        buffer = (ctypes.c_uint8 * len(content)).from_buffer_copy(content)
        projector = self._projector
        bitmap = projector.mtmd.mtmd_helper_bitmap_init_from_buf(projector.context, buffer, len(content), False)
        if not bitmap:
            raise LlamaKVError("an image cannot be decoded; give a PNG, JPEG, BMP or GIF file")
        return bitmap

    def _tokenize(self, context: Any, chunks: Any, text: Any, bitmaps: Any, count: int) -> Any:
        """Name each bitmap by its decoded content. Its chunks inherit the name."""
        mtmd = self._projector.mtmd
        self._check_length(text._obj.text)
        text._obj.add_special = self.begins_text
        for ordinal, bitmap in enumerate(bitmaps):
            shape = (
                mtmd.mtmd_bitmap_get_nx(bitmap),
                mtmd.mtmd_bitmap_get_ny(bitmap),
                mtmd.mtmd_bitmap_is_audio(bitmap),
            )
            hasher = hashlib.sha256(repr(shape).encode())
            hasher.update(ctypes.string_at(mtmd.mtmd_bitmap_get_data(bitmap), mtmd.mtmd_bitmap_get_n_bytes(bitmap)))
            mtmd.mtmd_bitmap_set_id(bitmap, f"{hasher.hexdigest()} {ordinal}".encode())
        return mtmd.mtmd_tokenize(context, chunks, text, bitmaps, count)

    def _note_text(self, tokens: list[int]) -> None:
        self.prompt.tokens = np.concatenate([self.prompt.tokens, as_tokens(tokens)])
        self.llama.n_tokens = len(self.prompt.tokens)

    def _note_media(self, context: Any, _llama: Any, chunk: Any, *rest: Any) -> int:
        mtmd = self._projector.mtmd
        name = mtmd.mtmd_input_chunk_get_id(chunk)
        if not name:
            raise LlamaKVError("this projector made a chunk that names no image, so it cannot be cached safely")
        self._chunks_seen[name] += 1
        shape = (self._chunks_seen[name], mtmd.mtmd_input_chunk_get_n_tokens(chunk))
        key = make_key(kinds.ENCODING, repr((self._projector.identity, name.split()[0], shape)).encode())
        noted = self._projector.chunks.get(key) or _Chunk(self._projector, chunk, key)
        self._projector.chunks[key] = self.prompt.media[len(self.prompt.tokens)] = noted
        self.prompt.tokens = np.concatenate([self.prompt.tokens, noted.tokens])
        new_position = rest[-1]._obj
        new_position.value = len(self.prompt.tokens)
        return 0

    def _complete(self, **arguments: Any) -> Any:
        prompt = self.prompt
        if len(prompt.tokens) and prompt.tokens[-1] < 0:
            raise LlamaKVError("the prompt ends with an image or audio clip, which gives no logits; add text after it")
        return self._create_completion(**arguments | {"prompt": MediaPrompt(prompt)})
