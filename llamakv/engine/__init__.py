"""Requests in and events out, many at once, in one context."""
