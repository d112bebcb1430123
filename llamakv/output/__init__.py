"""Turns sampled tokens into text, reasoning and tool calls, and holds them to a request's schemas."""
