"""The groups of sizes and weights that a graph's larger steps take."""

from dataclasses import dataclass

from jmodels_cli.engine.native import STRIP, Floats, lib
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.errors import JModelsError


@dataclass(frozen=True)
class Rotation:
    angles: Value
    rotated: int
    adjacent: bool
    position_scales: Floats | None = None  # Queries take one of these for each period.
    period: int = 0


@dataclass(frozen=True)
class HeadNorms:
    """The weights that normalize each head. Values are normalized without any."""

    query_norm: Floats | None = None
    key_norm: Floats | None = None
    normalize_values: bool = False
    epsilon: float = 0


@dataclass(frozen=True)
class DistanceBias:
    """A score gains its head's features times the table's row for the key's distance."""

    features: Value
    table: Floats


@dataclass(frozen=True)
class Growth:
    """A factor of 1 + rate * log(length / onset), once a text is longer than the onset."""

    rate: float
    onset: int


NO_GROWTH = Growth(0, 1)


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    size: int
    grouped: bool = False  # Neighbouring value heads share a key head. Otherwise they take turns.

    def __post_init__(self) -> None:
        if self.grouped and self.value_heads % self.key_heads:
            raise JModelsError(f"{self.value_heads} value heads cannot share {self.key_heads} keys")
        if self.size % STRIP or self.size > lib.JM_MAX_HEAD:
            raise JModelsError(
                f"a DeltaNet head has {self.size} dimensions, "
                f"and jmodels needs a multiple of {STRIP} up to {lib.JM_MAX_HEAD}"
            )

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together."""
        return (2 * self.key_heads + self.value_heads) * self.size


@dataclass(frozen=True)
class ScanHeads:
    """The shape of a Mamba-2 layer."""

    width: int
    heads: int
    groups: int
    state_size: int

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % (self.groups * STRIP) or self.state_size % 2:
            raise JModelsError(
                f"a Mamba-2 layer has {self.width} channels in {self.heads} heads and "
                f"{self.groups} groups, with a state of {self.state_size}; jmodels needs equal "
                f"heads, groups of a multiple of {STRIP} channels, and an even state"
            )

    @property
    def channels(self) -> int:
        """The width of x, B and C together."""
        return self.width + 2 * self.groups * self.state_size


@dataclass(frozen=True)
class Experts:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    used: int  # Each row chooses this many.
    scales: Floats | None = None  # Each expert's result has a factor of its own.
    biases: Floats | None = None  # With these, routing is by sigmoid, as jm_route says.
    unnormalized: bool = False
    least_total: float = 2**-14  # Sigmoids are divided by no less, as in llama.cpp.
    caps: tuple[float, float] = 0, 0  # These are the capped SwiGLU's, for the gate and the other.
