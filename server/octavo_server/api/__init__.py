"""HTTP. Each protocol is a thin translation onto `octavo_server.generation`.

app         puts the routes, the guards and the error handlers together
bodies      reads and checks a request's JSON
responses   JSON, server-sent events, and the watch for a client that leaves
openai/     completions, chat and models
"""
