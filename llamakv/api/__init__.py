"""OpenAI bodies to requests, and events to responses. There is no HTTP here."""
