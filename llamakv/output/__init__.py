"""Turns sampled tokens into text, reasoning and tool calls, and holds them to a request's schemas.

Before sampling, `schemas` and `grammar` write the grammar for constrained decoding. While tokens are sampled,
`detokenizer` makes text of them, and `parser` splits that up by the model's `reasoning_formats` and `tool_formats`.
`reader` joins the two, and `steering` constrains what follows from the text so far. `validation` then checks the answer
and the calls against the whole schemas.
"""
