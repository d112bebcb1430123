"""What the models of each family write when they think, call a tool and answer, under their real templates."""

import json
from typing import NamedTuple

from tests.helpers.templates import template_source
from tests.tiny.agent import RESULT_SIGN, write_agent

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]
QUESTION = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "How warm is Oslo?"}]
ARGUMENTS = {"city": "Oslo", "days": 2}
RESULT = f"It will be 21{RESULT_SIGN} and dry."
PLAN, REVIEW, ANSWER = "Let me look that up.", "That settles it.", "Mild: twenty-one degrees."
JSON = json.dumps(ARGUMENTS, separators=(",", ":"))
"""Spaced unlike any template's own JSON."""


class Family(NamedTuple):
    template: str
    calling: str
    answering: str

    @property
    def thinks(self):
        return PLAN in self.calling

    def write(self, path):
        return write_agent(path, template_source(self.template), self.calling, self.answering)


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call><|im_end|>'
TAGS = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>"
)
FAMILIES = {
    "Qwen 2.5": Family("Qwen-Qwen2.5-7B-Instruct", HERMES, f"{ANSWER}<|im_end|>"),
    "Qwen 3": Family(
        "Qwen-Qwen3-0.6B",
        f"<think>\n{PLAN}\n</think>\n\n{HERMES}",
        f"<think>\n{REVIEW}\n</think>\n\n{ANSWER}<|im_end|>",
    ),
    "Qwen 3-Coder": Family("Qwen3-Coder", TAGS, f"{ANSWER}<|im_end|>"),
    "Qwen 3.5": Family("Qwen3.5-4B", f"{PLAN}\n</think>\n\n{TAGS}", f"{REVIEW}\n</think>\n\n{ANSWER}<|im_end|>"),
    "Llama 3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        f'{{"name": "weather", "parameters": {JSON}}}<|eom_id|>',
        f"{ANSWER}<|eot_id|>",
    ),
    "Gemma 4": Family(
        "google-gemma-4-31B-it",
        f'<|channel>thought\n{PLAN}<channel|><|tool_call>call:weather{{city:<|"|>Oslo<|"|>,days:2}}<tool_call|><|tool_response>',
        f"<|channel>thought\n{REVIEW}<channel|>{ANSWER}<turn|>",
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        f"<|channel|>analysis<|message|>{PLAN}<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{JSON}<|call|>",
        f"<|channel|>analysis<|message|>{REVIEW}<|end|><|start|>assistant<|channel|>final<|message|>{ANSWER}<|return|>",
    ),
    "GLM": Family(
        "GLM-4.7-Flash",
        f"{PLAN}</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><|observation|>",
        f"{REVIEW}</think>{ANSWER}<|user|>",
    ),
    "DeepSeek": Family(
        "deepseek-ai-DeepSeek-V4",
        f'{PLAN}</think>\n\n<|DSML|tool_calls>\n<|DSML|invoke name="weather">\n<|DSML|parameter name="city" '
        'string="true">Oslo</|DSML|parameter>\n<|DSML|parameter name="days" string="false">2</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|tool_calls>".replace("|", "\uff5c")
        + _deepseek("<|end_of_sentence|>"),
        f"{REVIEW}</think>{ANSWER}" + _deepseek("<|end_of_sentence|>"),
    ),
    "Mistral": Family(
        "Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]weather[CALL_ID]x7Kq2mPz9[ARGS]{JSON}</s>", f"{ANSWER}</s>"
    ),
    "Granite": Family(
        "ibm-granite-granite-4.0", HERMES.replace("<|im_end|>", "<|end_of_text|>"), f"{ANSWER}<|end_of_text|>"
    ),
    "LFM": Family(
        "LFM2.5-8B-A1B",
        f'<think>{PLAN}</think><|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|><|im_end|>',
        f"<think>{REVIEW}</think>{ANSWER}<|im_end|>",
    ),
}
