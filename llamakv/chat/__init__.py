"""`llamakv chat`: a conversation with a model, as one answer or in a terminal.

`start` reads what the command line names. `chat.Chat` then changes and saves the conversation, and has `runner` answer
each turn, with a prompt from `prompts` that `context_window` has made to fit. With --in-parts, `inquiry` first asks
each of the `parts`. `terminal` and `display` face the user.
"""
