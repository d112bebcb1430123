"""Conversations, and the terminal loop that holds them."""
