"""The engine's own process, which keeps HTTP and text out of its interpreter.

replicas  all of a front end's engines, of which -dp gives several
client    the handle on one: starts it, sends it requests, hears its steps
watchdog  decides when it has stopped
main      what runs inside it
wire      the messages between the two
"""
