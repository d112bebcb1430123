"""Turns chat messages into tokens, through the model's chat template."""
