"""`llamakv chat`: a conversation with a model, as one answer or in a terminal.

`start` reads what the command line names. `chat.Chat` then changes and saves the conversation, and has `runner` answer
each turn, with a prompt from `prompts` that `context_window` has made to fit. `terminal` and `display` face the user.
"""
