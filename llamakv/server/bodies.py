"""The stock request bodies, with the fields of today's OpenAI API that they drop."""

from typing import Any

from llama_cpp.server.types import CreateChatCompletionRequest, CreateCompletionRequest
from pydantic import BaseModel, Field, field_validator, model_validator


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionBody(CreateCompletionRequest):
    stream_options: StreamOptions | None = None

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, prompt: str | list[str]) -> str | list[str]:
        if isinstance(prompt, list) and len(prompt) > 1:
            raise ValueError("several prompts are not supported; send one request for each")
        return prompt


class ChatBody(CreateChatCompletionRequest):
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _limit_under_its_newer_name(self) -> "ChatBody":
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def image_urls(self) -> list[str]:
        contents: list[Any] = [message.get("content") for message in self.messages]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        images = [part["image_url"] for part in parts if part["type"] == "image_url"]
        return [image if isinstance(image, str) else image["url"] for image in images]
