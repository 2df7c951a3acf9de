"""`octavo run-batch`: a file of requests in, and a file of results out.

command      the flags
job          the order in which a job starts and ends
source       the input's lines, from a file, a pipe or a URL
lines        what a line of each file holds
fingerprint  tells one model, with its settings, from another
ledger       every request and the place of its result, on disk
output       a file that can be resumed, or a stream
runner       keeps the engine's batch full
calls        one request through the server's routes
progress     the bar, and the closing summary
"""
