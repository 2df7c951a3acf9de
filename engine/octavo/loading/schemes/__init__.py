"""One reader for each way in which checkpoints store quantized weights.

A module here turns its method's configuration into `Rule`s, which give each projection a `Scheme`.
The scheme names the tensors to expect, and repacks them into the kernels' one layout.
"""
