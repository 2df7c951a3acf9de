"""The one generation path, which knows no protocol.

A protocol fills in a `Job` and calls `await service.start(job)`. It gets a `Generation`, which
yields lists of `Delta`s, one delta for each token. A whole answer is those deltas, collected.

    job         what a protocol asks for
    model       the served model's text side: job -> the engine's requests
    service     admission, and the routing of each step's updates
    generation  one job in flight
    choice      one sequence's deltas, put together
"""
