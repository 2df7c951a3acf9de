"""The engine's own process, which keeps HTTP and text out of its interpreter.

client    the front end's handle: starts it, sends it requests, hears its steps
watchdog  decides when it has stopped
main      what runs inside it
wire      the messages between the two
"""
