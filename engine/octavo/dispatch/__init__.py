"""What `AsyncLLM` runs on the event loop. It knows no protocol.

dispatcher  sends plans to the engine's process, and routes each step's updates back
generation  one plan in flight, which gives out a delta for each token
stats       what the dispatcher tells a metrics page
threads     slow work, kept off the event loop
trials      waits for the trials of new grammars
"""
