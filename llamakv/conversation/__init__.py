"""Between text and tokens: messages to a prompt, and sampled tokens to a reply."""
