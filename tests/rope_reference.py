"""RoPE as a product of complex float64 numbers."""

import torch


def reference_rope(x, turns, adjacent=False, last=False, magnitude=1.0):
    """`x` is [tokens, heads, width], and `turns` [tokens, pairs] is in radians."""
    x, pairs = x.double().clone(), turns.size(1)
    block = x[..., x.size(2) - 2 * pairs :] if last else x[..., : 2 * pairs]
    real, imaginary = (block[..., ::2], block[..., 1::2]) if adjacent else block.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.exp(1j * turns.double())[:, None] * magnitude
    real.copy_(turned.real)
    imaginary.copy_(turned.imag)
    return x
