"""An OpenAI-compatible HTTP server over `gemcut.Engine`. It needs the `serve` extra.

server.py      the routes, and the process
exchange.py    one completion request, and the limits on it
protocol.py    request bodies, and errors in OpenAI's form
jobs.py        from a body to the engine's prompts and options
replies.py     from the engine's answers to choices
messages.py    reasoning text and tool calls
worker.py      the thread that runs the engine's steps
metrics.py     for Prometheus
"""
