"""Turns chats with images and audio into prompts, and encodes and decodes their media through llama.cpp's mtmd.

mtmd splits a prompt into *chunks*, each of them text, an image or an audio clip. A stock multimodal handler clears the
context and decodes the chunks one by one. Here it runs against stand-ins that only record them (`_ChunkRecorder`), so
that the cache can decide which need decoding, and which need encoding by the `Projector`.
"""

import copy
import ctypes
import hashlib
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPException
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import llama_cpp
import numpy as np
from llama_cpp import Llama, llama_chat_format

from llamakv.cache import kinds
from llamakv.cache.fingerprint import Fingerprint
from llamakv.cache.namespaces import namespace_digest
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.segment_header import with_source
from llamakv.cache.prefix.tokens import NO_TOKENS, as_tokens, media_tokens
from llamakv.cache.store.entry import Entry, Payload, Record, make_key
from llamakv.cache.store.ram import allocate
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError, ProjectorError
from llamakv.llamacpp.log import checked_step, logged_errors, printable_log
from llamakv.llamacpp.prompts import MediaPrompt, Prompt, check_length
from llamakv.llamacpp.revision import llama_cpp_revision
from llamakv.llamacpp.stock import Arguments, first_call, stand_in_for

_STOCK_HANDLERS = (llama_chat_format.Llava15ChatHandler, llama_chat_format.MTMDChatHandler)
_FLOAT_BYTES = 4
# llama.cpp's default. Images are never scaled down to fewer tokens, so that a small `n_ubatch` costs no detail.
_USUAL_MICRO_BATCH = 512
# No projector makes one token of a larger square.
_MOST_TOKEN_PIXELS = 64


class Projector:
    """The encoder of a chat handler's images and audio. Its outputs are cached in the store."""

    def __init__(self, llm: Llama, store: Store, params: llama_cpp.llama_context_params) -> None:
        self.handler = cast(Any, llm.chat_handler)
        self.mtmd = self.handler._mtmd_cpp
        # mtmd has a log of its own, which prints each prompt. This makes it obey `verbose` as llama.cpp's does.
        self.mtmd.mtmd_helper_log_set(printable_log, ctypes.c_void_p(0))
        self._load(llm)
        most_tokens = max(int(params.n_ubatch), _USUAL_MICRO_BATCH)
        self.whole_image_tokens = self._whole_image_tokens(most_tokens)
        """The size of a large image if its tokens attend both ways, and so must share a micro-batch. Otherwise 0."""
        if self.whole_image_tokens > most_tokens:
            self._load(llm, most_image_tokens=most_tokens)
            self.whole_image_tokens = self._whole_image_tokens(most_tokens)
        if self.whole_image_tokens:  # An image of another shape can come closer to the limit than a square does.
            self.whole_image_tokens = max(self.whole_image_tokens, most_tokens)
        self.store = store
        self.batch_tokens = int(params.n_batch)
        self.chunks: weakref.WeakValueDictionary[str, _Chunk] = weakref.WeakValueDictionary()
        """The media chunks in use. A chunk holds its pixels, so all prompts with the same image share one."""
        self._encoder_lock = threading.Lock()
        self._width = llama_cpp.llama_model_n_embd_inp(llm.model)
        # The stock handlers leave preprocessing to the projector's own header.
        content = Fingerprint(Path(self.handler.clip_model_path), store).value()
        self.identity = f"{content} {llama_cpp_revision()} {llm.context_params.flash_attn_type}"

    def _load(self, llm: Llama, most_image_tokens: int | None = None) -> None:
        """Have the handler load its projector. With a limit, it loads again and scales larger images down to that."""
        handler = self.handler
        if most_image_tokens:
            params = self.mtmd.mtmd_context_params_default()
            params.image_max_tokens = most_image_tokens
            self.mtmd.mtmd_free(handler.mtmd_ctx)
            handler.mtmd_ctx = None
            handler._mtmd_cpp = stand_in_for(self.mtmd, mtmd_context_params_default=lambda: params)
        try:
            with logged_errors() as reason:
                handler._init_mtmd_context(llm)
        except ValueError as error:
            raise ProjectorError(
                f"{handler.clip_model_path} is no vision projector for this model{reason}; "
                "give the mmproj file made for it"
            ) from error
        finally:
            handler._mtmd_cpp = self.mtmd
        self.context = handler.mtmd_ctx

    def _whole_image_tokens(self, most_tokens: int) -> int:
        """Return the tokens of a blank image with the pixels for over `most_tokens`, or 0 if attention is causal.

        This finds the projector's limit, which mtmd's C API does not tell.
        """
        mtmd = self.mtmd
        if not mtmd.mtmd_decode_use_non_causal(self.context, None):
            return 0
        side = (math.isqrt(most_tokens) + 1) * _MOST_TOKEN_PIXELS
        bitmap = mtmd.mtmd_bitmap_init(side, side, (ctypes.c_uint8 * (3 * side * side))())
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        try:
            text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
            mtmd.mtmd_tokenize(self.context, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
            found = (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks)))
            return int(max(map(mtmd.mtmd_input_chunk_get_n_tokens, found), default=0))
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def serves(self, llm: Llama, store: Store) -> bool:
        """Return whether this is still the loaded projector of `llm`'s chat handler, and uses `store`."""
        is_loaded = self.handler.mtmd_ctx == self.context
        return bool(is_loaded) and llm.chat_handler is self.handler and store is self.store

    def encode(self, chunk: Any, key: str, origin: WriteOrigin | None) -> Payload:
        """Return the projector's output for a chunk. Without a `origin`, it leaves no trace in the store."""
        size = self.mtmd.mtmd_input_chunk_get_n_tokens(chunk) * self._width * _FLOAT_BYTES
        with self._encoder_lock:
            stored = self.store.get(key)
            if stored is not None and len(stored) == size:
                if origin:
                    self.store.touch([key])
                return stored
            with checked_step():
                failed = self.mtmd.mtmd_encode_chunk(self.context, chunk)
            if failed:
                raise RuntimeError("the projector could not encode an image or audio clip")
            encoding = allocate(size)
            target = np.frombuffer(encoding, np.uint8).ctypes.data
            ctypes.memmove(target, self.mtmd.mtmd_get_output_embd(self.context), size)
            if origin:
                self.store.put(Entry(Record(key, note=with_source(b"", origin.source)), encoding, since=origin.since))
            return encoding

    def run_handler(
        self, llm: Llama, arguments: Arguments, context_tokens: int, create_completion: Callable[..., Any]
    ) -> Any:
        """Call the chat handler, which decodes nothing and gives `create_completion` a `MediaPrompt`."""
        with closing(_ChunkRecorder(llm, self, context_tokens, create_completion)) as recorder:
            return recorder.llama.chat_handler(llama=recorder.llama, **arguments)

    def read_media(self, llm: Llama, url: str) -> Prompt:
        """Return a prompt of one image or audio clip, with the tokens that the projector puts around it."""
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        marker = self.mtmd.mtmd_default_marker().decode()

        def run(stop: Callable[..., Any]) -> None:
            recorder.llama.create_completion = stop
            handler(llama=recorder.llama, messages=messages)

        with closing(_ChunkRecorder(llm, self, sys.maxsize, lambda: None)) as recorder:
            handler = recorder.llama.chat_handler
            handler.CHAT_FORMAT, handler._get_chat_template = marker, lambda llama: marker
            recorder.begins_text = False
            first_call(run, "prompt")
            return recorder.prompt


def has_stock_media_handler(llm: Llama) -> bool:
    """Return whether the chat handler is one of llama-cpp-python's multimodal ones, with the stock `__call__`.

    A handler with a `__call__` of its own could decode in ways that the stand-ins do not see.
    """
    handler = llm.chat_handler
    return isinstance(handler, _STOCK_HANDLERS) and type(handler).__call__.__module__ == llama_chat_format.__name__


class _Chunk:
    """One image or audio clip of a prompt, as mtmd has prepared it. This implements `MediaChunk`."""

    def __init__(self, projector: Projector, chunk: Any, key: str) -> None:
        mtmd = projector.mtmd
        self.cells = int(mtmd.mtmd_input_chunk_get_n_tokens(chunk))
        positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self._attends_both_ways = mtmd.mtmd_decode_use_non_causal(projector.context, chunk)
        # The number says how many tokens attended to each other, which the KV depends on.
        self.tokens = media_tokens(f"{key} {self.cells if self._attends_both_ways else 0}", positions)
        self._projector = projector
        self._key = key
        self._chunk = mtmd.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk)

    def encode(self, namespace: str, origin: WriteOrigin | None) -> Payload:
        key = make_key(kinds.ENCODING, f"{self._key} {namespace}".encode()) if namespace else self._key
        return self._projector.encode(self._chunk, key, origin)

    def decode(self, encoding: Payload, context: llama_cpp.llama_context_p, sequence: int, position: int) -> None:
        projector, micro_batch = self._projector, llama_cpp.llama_n_ubatch(context)
        if self._attends_both_ways and self.cells > micro_batch:
            raise LlamaKVError(
                f"this model must decode an image's {self.cells:,} tokens at once, and a micro-batch holds "
                f"{micro_batch:,}; load it with n_batch and n_ubatch of at least {self.cells}"
            )
        with checked_step(context):
            failed = projector.mtmd.mtmd_helper_decode_image_chunk(
                projector.context,
                context,
                self._chunk,
                np.frombuffer(encoding, np.float32).ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
                position,
                sequence,
                self.cells if self._attends_both_ways else projector.batch_tokens,
                ctypes.byref(llama_cpp.llama_pos()),
                projector.mtmd.mtmd_helper_post_decode_callback(),
                None,
            )
        if failed:
            raise LlamaKVError(f"llama.cpp could not decode an image or audio clip (code {failed}); raise n_ctx")


class _ChunkRecorder:
    """The stand-ins for a `Llama`, its chat handler and mtmd, which record one chat's chunks in `prompt`."""

    def __init__(
        self, llm: Llama, projector: Projector, context_tokens: int, create_completion: Callable[..., Any]
    ) -> None:
        self._check_length = partial(check_length, llm, context_tokens=context_tokens)
        self._projector = projector
        self._create_completion = create_completion
        self._bos = llm.token_bos()
        self.prompt = Prompt(NO_TOKENS)
        self.begins_text = True
        """Whether the prompt starts a text, so that it gets the model's BOS token."""
        self._chunks_seen: Counter[bytes] = Counter()
        handler = copy.copy(projector.handler)
        handler._create_bitmap_from_bytes = self._read_bitmap
        handler.load_image = self._read_url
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
        if isinstance(handler, llama_chat_format.MTMDChatHandler):
            # Otherwise the handler gives its template an empty `bos_token` and `eos_token`.
            self.llama.detokenize = partial(llm.detokenize, special=True)

    def close(self) -> None:
        """Drop the stand-ins. They refer to each other, and that cycle must not keep the model or the chunks alive."""
        vars(self).clear()

    def _read_url(self, url: str) -> bytes:
        try:
            content: bytes = self._projector.handler.load_image(url)
        except (ValueError, IndexError, HTTPException) as error:
            raise LlamaKVError(f"cannot read an image: {error!s:.200}; check its URL") from error
        return content

    def _read_bitmap(self, content: bytes) -> Any:
        """Decode the bytes of an image or audio file.

        The stock method points the whole process's output at the null device meanwhile, which threads can make lasting.
        """
        buffer = (ctypes.c_uint8 * len(content)).from_buffer_copy(content)
        projector = self._projector
        bitmap = projector.mtmd.mtmd_helper_bitmap_init_from_buf(projector.context, buffer, len(content), False)
        if not bitmap:
            raise LlamaKVError("an image cannot be decoded; give a PNG, JPEG, BMP or GIF file")
        return bitmap

    def _tokenize(self, context: Any, chunks: Any, text: Any, bitmaps: Any, count: int) -> Any:
        """Run `mtmd_tokenize`, after naming each bitmap by a hash of its content. Its chunks inherit the name."""
        mtmd = self._projector.mtmd
        self._check_length(text._obj.text)
        text._obj.add_special = self.begins_text
        for ordinal, bitmap in enumerate(bitmaps):
            width, height = mtmd.mtmd_bitmap_get_nx(bitmap), mtmd.mtmd_bitmap_get_ny(bitmap)
            hasher = hashlib.sha256(repr((width, height, mtmd.mtmd_bitmap_is_audio(bitmap))).encode())
            hasher.update(ctypes.string_at(mtmd.mtmd_bitmap_get_data(bitmap), mtmd.mtmd_bitmap_get_n_bytes(bitmap)))
            mtmd.mtmd_bitmap_set_id(bitmap, f"{hasher.hexdigest()} {ordinal}".encode())
        if code := mtmd.mtmd_tokenize(context, chunks, text, bitmaps, count):
            raise LlamaKVError(f"the projector cannot take these images or audio clips (code {code}); give others")
        return 0

    def _note_text(self, tokens: list[int]) -> None:
        """Record a chunk of text, in place of `Llama.eval`."""
        if not len(self.prompt.tokens) and tokens[:2] == [self._bos, self._bos]:
            tokens = tokens[1:]  # The stock handlers add BOS even where the template has written it.
        self.prompt.tokens = np.concatenate([self.prompt.tokens, as_tokens(tokens)])
        self.llama.n_tokens = len(self.prompt.tokens)

    def _note_media(self, context: Any, _llama: Any, chunk: Any, *rest: Any) -> int:
        """Record a chunk of media, in place of `mtmd_helper_eval_chunk_single`."""
        mtmd = self._projector.mtmd
        name = mtmd.mtmd_input_chunk_get_id(chunk)
        if not name:
            raise LlamaKVError("this projector made a chunk that names no image, so it cannot be cached safely")
        self._chunks_seen[name] += 1
        shape = (self._chunks_seen[name], mtmd.mtmd_input_chunk_get_n_tokens(chunk))
        key = make_key(kinds.ENCODING, repr((self._projector.identity, name.split()[0], shape)).encode())
        own_key = f"{namespace_digest()} {key}"
        noted = self._projector.chunks.get(own_key) or _Chunk(self._projector, chunk, key)
        self._projector.chunks[own_key] = self.prompt.media[len(self.prompt.tokens)] = noted
        self.prompt.tokens = np.concatenate([self.prompt.tokens, noted.tokens])
        new_position = rest[-1]._obj
        new_position.value = len(self.prompt.tokens)
        return 0

    def _complete(self, **arguments: Any) -> Any:
        """Ask for the real completion, with the recorded prompt in place of the handler's tokens."""
        prompt = self.prompt
        if len(prompt.tokens) and prompt.tokens[-1] < 0:
            raise LlamaKVError("the prompt ends with an image or audio clip, which gives no logits; add text after it")
        return self._create_completion(**arguments | {"prompt": MediaPrompt(prompt)})
