"""`/v1/responses`, without its stored state: a request carries the whole conversation."""
