"""Turns chat messages into tokens, through the model's chat template.

`render.render_chat` runs the steps. `template` chooses the template, `history` replaces what the model cannot take,
`messages` reads the client's messages, and `capabilities` finds out what the template can show. `normalize` fits the
messages to that and renders them, and `tokenizer` tokenizes the result without special-token injection.
"""
