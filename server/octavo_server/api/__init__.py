"""HTTP. Each protocol is a thin translation onto `octavo_server.generation`.

app         puts the routes, the guards and the error handlers together
bodies      reads and checks a request's JSON
sending     JSON, server-sent events, and the watch for a client that leaves
fields      the sampling fields that every protocol takes
transcript  a protocol's items or blocks, as a template's messages
blocks      an answer as blocks that open, grow and close
openai/     completions, chat, responses and models
anthropic/  messages
"""
