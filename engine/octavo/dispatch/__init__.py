"""What `AsyncLLM` runs on the event loop. It knows no protocol.

controller  pauses the engines, puts them to sleep and gives them weights
dispatcher  sends plans to the engines' processes, and routes each step's updates back
generation  one plan in flight, which gives out a delta for each token
placement   weighs a replica's cache against its load, for -dp and for the cluster
prefixes    the keys by which it recognises a prompt's beginning
stats       what the dispatcher tells a metrics page
threads     slow work, kept off the event loop
trials      waits for the trials of new grammars
"""
