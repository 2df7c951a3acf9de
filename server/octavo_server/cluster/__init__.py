"""Replicas on Ray Serve. The other commands never import Ray.

command        `octavo cluster`
flags          its flags, which a Serve config can also give
local_ray      a private Ray on this machine
ray_patches    the two changes inside Ray that keep that one private
proxy          gives Ray's HTTP proxy the connections of `octavo serve`
application    the two deployments, and what they ask of Ray
ingress        guards the API, and passes each request to a replica
links          has Serve choose that replica, and keeps a link to each
serve_check    refuses a Ray that lacks what those need
link           carries many requests and answers in each of Ray's calls
client_answer  ends an answer whose replica is lost
replica        the ordinary app and engine process, inside an actor
outboxes       its end of the links
batches        gathers an answer into few messages
pace           decides for how long
router         tells Ray what the engine package's `Placement` decides
prefixes       its keys, from a request's JSON
"""
