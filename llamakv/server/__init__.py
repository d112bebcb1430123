"""`llamakv serve`: the engine behind OpenAI's and Anthropic's HTTP APIs. These modules need the `serve` extra.

`launch` opens the port, loads the first of the models that `config` lists, and runs uvicorn. A request then passes
`request_log`, which follows it to its end, and `access`, which checks its origin and API key, and joins the queue. Its
handler in `app` reads and parses the body, borrows the model from `model_pool`, and gives the body to that model's
`Responder`, which renders the prompt and submits it to the engine. `streaming` sends what comes back, whole or as
server-sent events (SSE). If any step raises, `errors` turns that into the protocol's error response.
"""
