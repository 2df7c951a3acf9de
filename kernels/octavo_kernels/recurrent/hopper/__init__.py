"""The chunked delta rule in Gluon, with Hopper's TMA copies and asynchronous matmuls."""
