"""The one generation path, which knows no protocol.

A protocol fills in a `Job`, and `service.generate(job)` turns that into a `Generation`, which
gives lists of `Delta`s, one delta for each token. A whole answer is those deltas, collected.

    model       the served model's text side: job -> the engine's requests
    service     admission, and the routing of each step's updates
    threads     slow work, kept off the event loop
    generation  one job in flight
"""
