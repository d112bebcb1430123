"""Translates each protocol's bodies into requests, and events into its responses. There is no HTTP here."""
