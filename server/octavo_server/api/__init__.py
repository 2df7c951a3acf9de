"""HTTP. Each protocol is a thin translation onto a `Job`.

app          puts the routes, the guards and the error handlers together
auth         the guard for keys, and each key's own prefix cache
origins      the guard against other web pages
root_path    a proxy's prefix
bodies       reads a request's JSON, within `body_limits`
image_spans  tells a body's images from its text
unreadable   says why a body is no JSON
invalid      says why it does not fit its model
schema       what the pydantic models are made from
description  /openapi.json
reply        runs a job, sends its answer, and watches for a client that leaves
delta_log    keeps a whole answer's deltas compactly
sending      ids, JSON and server-sent events
fields       the sampling fields that every protocol takes
transcript   a protocol's items or blocks, as a template's messages
media        their images, and notes for what a model cannot read
blocks       an answer as blocks that open, grow and close
openai/      completions, chat, responses and models
anthropic/   messages
"""
