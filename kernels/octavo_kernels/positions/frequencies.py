"""RoPE's frequencies under each scaling that stretches a context, and ALiBi's slopes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.type_checks import checks_classes


class Frequencies(NamedTuple):
    """Pair i turns by `values[i]` radians a position, and is multiplied by `magnitude`.

    `values` is fp32 [R / 2], where R is `rotated_dim`, the number of channels that rotate.
    `trained_length` is a config's `original_max_position_embeddings`.
    """

    values: Tensor
    magnitude: float = 1.0

    @classmethod
    @checks_classes
    def plain(cls, rotated_dim: int, theta: float = 10000.0) -> Frequencies:
        if rotated_dim % 2 or rotated_dim < 2:
            raise ValueError(f"rotated_dim must be even and at least 2, not {rotated_dim}")
        _check_positive(theta=theta)
        exponents = torch.arange(0, rotated_dim, 2, dtype=torch.float32) / rotated_dim
        return cls(1.0 / theta**exponents)

    @classmethod
    @checks_classes
    def linear(cls, rotated_dim: int, theta: float, factor: float) -> Frequencies:
        _check_positive(factor=factor)
        return cls(cls.plain(rotated_dim, theta).values / factor)

    @classmethod
    @checks_classes
    def llama3(
        cls,
        rotated_dim: int,
        theta: float,
        factor: float,
        trained_length: float,
        *,
        low_freq_factor: float = 1.0,
        high_freq_factor: float = 4.0,
    ) -> Frequencies:
        _check_positive(factor=factor, trained_length=trained_length)
        if not high_freq_factor > low_freq_factor:
            raise ValueError(
                f"high_freq_factor must exceed low_freq_factor ({low_freq_factor}), "
                f"not be {high_freq_factor}"
            )
        base = cls.plain(rotated_dim, theta).values
        turns = trained_length * base / (2 * math.pi)
        ramp = (high_freq_factor - turns) / (high_freq_factor - low_freq_factor)
        return cls(_stretch(base, factor, ramp))

    @classmethod
    @checks_classes
    def yarn(
        cls,
        rotated_dim: int,
        theta: float,
        factor: float,
        trained_length: float,
        *,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        truncate: bool = True,
        attention_factor: float | None = None,
        mscale: float | None = None,
        mscale_all_dim: float | None = None,
    ) -> Frequencies:
        base = cls.plain(rotated_dim, theta).values
        _check_positive(
            factor=factor, trained_length=trained_length, beta_fast=beta_fast, beta_slow=beta_slow
        )
        if theta == 1:
            raise ValueError("theta must not be 1, where all pairs turn alike")

        def pair_making(turns: float) -> float:
            return rotated_dim / 2 * math.log(trained_length / (2 * math.pi * turns), theta)

        low, high = pair_making(beta_fast), pair_making(beta_slow)
        if truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rotated_dim - 1)
        ramp = (torch.arange(len(base), dtype=torch.float32) - low) / max(high - low, 0.001)
        if attention_factor is None:
            attention_factor = (
                yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim)
                if mscale and mscale_all_dim
                else yarn_magnitude(factor)
            )
        return cls(_stretch(base, factor, ramp), attention_factor)

    @classmethod
    @checks_classes
    def longrope(
        cls,
        rotated_dim: int,
        theta: float,
        factor: float,
        trained_length: float,
        pair_factors: Sequence[float],
        *,
        attention_factor: float | None = None,
    ) -> Frequencies:
        """`factor` is the longest context over `trained_length`.

        `pair_factors` is a config's `short_factor` for a sequence of up to `trained_length` tokens,
        and its `long_factor` for every token of a longer one.
        """
        base = cls.plain(rotated_dim, theta).values
        if len(pair_factors) != len(base):
            raise ValueError(f"pair_factors must hold {len(base)} numbers, not {len(pair_factors)}")
        _check_positive(factor=factor, pair_factors=min(pair_factors))
        if trained_length < 2:
            raise ValueError(f"trained_length must be at least 2, not {trained_length}")
        if attention_factor is None:
            attention_factor = math.sqrt(1 + math.log(max(factor, 1), trained_length))
        return cls(base / base.new_tensor(pair_factors), attention_factor)

    @checks_classes
    def to(self, device: torch.device | str) -> Frequencies:
        return Frequencies(self.values.to(device), self.magnitude)

    @checks_classes
    def at(self, positions: Tensor) -> Tensor:
        """fp32 [len(positions), R]: for each position, R / 2 cosines and then R / 2 sines."""
        angles = positions[:, None] * self.values.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.magnitude)

    @checks_classes
    def table(self, length: int, device: torch.device | str = "cpu") -> Tensor:
        """The `angles` that the ops take, for positions below `length`."""
        if torch.device(device).type == "meta":  # arithmetic there imports much of PyTorch
            return torch.empty(length, 2 * len(self.values), dtype=torch.float32, device=device)
        return self.at(torch.arange(length, device=device))


def yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    """How much YaRN lengthens queries and keys for a context `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


@checks_classes
def alibi_slopes(num_heads: int, device: torch.device | str = "cpu") -> Tensor:
    """fp32 [num_heads]. Attention adds slope times (key's position - query's) to each logit."""
    _check_positive(num_heads=num_heads)
    whole = 1 << (num_heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (num_heads - whole), 2)]
    slopes = [2 ** (-4 * step / whole) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)


def _stretch(frequencies: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """Frequencies stay where the ramp is 0, and are divided by `factor` where it is 1."""
    return torch.lerp(frequencies, frequencies / factor, ramp.clamp(0, 1))


def _check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {number}")
