"""The types that type checkers see for a wrapped `Llama`'s completion methods.

They are the stock types, with `stream_options`, the usage's `cached_tokens`, and overloads that tell a stream from a
whole result. This file does not exist at run time.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from llama_cpp import llama_types as stock
from llama_cpp.llama import LogitsProcessorList, StoppingCriteriaList
from llama_cpp.llama_grammar import LlamaGrammar
from typing_extensions import NotRequired, TypedDict, Unpack

class PromptTokensDetails(TypedDict):
    cached_tokens: int

class CompletionTokensDetails(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int

class Usage(stock.CompletionUsage):
    completion_tokens_details: NotRequired[CompletionTokensDetails]
    prompt_tokens_details: PromptTokensDetails

class _Result(TypedDict):
    id: str
    created: int
    model: str

class Completion(_Result):
    object: Literal["text_completion"]
    choices: list[stock.CompletionChoice]
    usage: Usage

class CompletionChunk(_Result):
    object: Literal["text_completion"]
    choices: list[stock.CompletionChoice]
    usage: NotRequired[Usage]

class ChatMessage(TypedDict):
    role: Literal["assistant", "function"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[stock.ChatCompletionMessageToolCalls]
    function_call: NotRequired[stock.ChatCompletionResponseFunctionCall]

class ChatChoice(TypedDict):
    index: int
    message: ChatMessage
    logprobs: stock.ChatCompletionLogprobs | None
    finish_reason: str | None
    confidence: NotRequired[float]
    probabilities: NotRequired[dict[str, float]]

class ChatCompletion(_Result):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage

class ChatChunk(_Result):
    object: Literal["chat.completion.chunk"]
    choices: list[stock.ChatCompletionStreamResponseChoice]
    usage: NotRequired[Usage]

class _Options(TypedDict, total=False):
    stream_options: dict[str, bool] | None
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    typical_p: float
    stop: str | list[str] | None
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    tfs_z: float
    mirostat_mode: int
    mirostat_tau: float
    mirostat_eta: float
    model: str | None
    logits_processor: LogitsProcessorList | None
    grammar: LlamaGrammar | None
    logit_bias: dict[int, float] | None

class _CompletionOptions(_Options, total=False):
    suffix: str | None
    logprobs: int | None
    echo: bool
    stopping_criteria: StoppingCriteriaList | None

class _ChatOptions(_Options, total=False):
    functions: list[stock.ChatCompletionFunction] | None
    function_call: stock.ChatCompletionRequestFunctionCall | None
    tools: list[stock.ChatCompletionTool] | None
    tool_choice: stock.ChatCompletionToolChoiceOption | None
    response_format: Mapping[str, Any] | None
    logprobs: bool | None
    top_logprobs: int | None
    # The rest need `native_chat`.
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool
    labels: Sequence[str] | None
    n: int
    parallel_tool_calls: bool
    reasoning_budget: int | None
    reasoning_effort: str | None

class Signatures:
    @overload
    def __call__(
        self: Any, prompt: str, *, stream: Literal[False] = ..., **options: Unpack[_CompletionOptions]
    ) -> Completion: ...
    @overload
    def __call__(
        self: Any, prompt: str, *, stream: Literal[True], **options: Unpack[_CompletionOptions]
    ) -> Iterator[CompletionChunk]: ...
    @overload
    def __call__(
        self: Any, prompt: str, *others: Any, stream: bool = ..., **options: Unpack[_CompletionOptions]
    ) -> Completion | Iterator[CompletionChunk]: ...
    @overload
    def create_completion(
        self: Any, prompt: str | list[int], *, stream: Literal[False] = ..., **options: Unpack[_CompletionOptions]
    ) -> Completion: ...
    @overload
    def create_completion(
        self: Any, prompt: str | list[int], *, stream: Literal[True], **options: Unpack[_CompletionOptions]
    ) -> Iterator[CompletionChunk]: ...
    @overload
    def create_completion(
        self: Any, prompt: str | list[int], *others: Any, stream: bool = ..., **options: Unpack[_CompletionOptions]
    ) -> Completion | Iterator[CompletionChunk]: ...
    @overload
    def create_chat_completion(
        self: Any,
        messages: Sequence[Mapping[str, Any]],
        *,
        stream: Literal[False] = ...,
        **options: Unpack[_ChatOptions],
    ) -> ChatCompletion: ...
    @overload
    def create_chat_completion(
        self: Any, messages: Sequence[Mapping[str, Any]], *, stream: Literal[True], **options: Unpack[_ChatOptions]
    ) -> Iterator[ChatChunk]: ...
    @overload
    def create_chat_completion(
        self: Any,
        messages: Sequence[Mapping[str, Any]],
        *others: Any,
        stream: bool = ...,
        **options: Unpack[_ChatOptions],
    ) -> ChatCompletion | Iterator[ChatChunk]: ...
