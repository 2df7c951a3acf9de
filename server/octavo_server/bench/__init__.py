"""`octavo bench`: measures servers and the engine."""
