"""`llamakv serve`: the engine behind OpenAI's, Anthropic's and Ollama's HTTP APIs. This needs the `serve` extra.

`launch` reads the `config`, opens the port, loads the first of the models that `catalog` lists, and runs uvicorn on
`app`. A request then passes `request_log`, which follows it to its end, and `access`, which checks its origin and API
key, and joins the queue. Its handler, in `handlers` or `ollama_handlers`, gets the body from `reading` and translates
it. `dispatch` borrows the model from `model_pool`, and gives the body to that model's `Responder`, which renders the
prompt and submits it to the engine. `streaming` sends what comes back, whole or framed by one of the `encoders`. If any
step raises, `errors` turns that into the protocol's error response.
"""
