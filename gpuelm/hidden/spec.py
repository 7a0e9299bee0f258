"""What the user asked of the hidden layer."""

from dataclasses import dataclass

from gpuelm.backend.nodes import Nodes


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Checked parameters. A `gain` or `direct_links` of None, or an `init` of "auto", is open."""

    n_hidden: int
    activations: tuple[str, ...]
    init: str | Nodes
    gain: float | None
    scaling: str | None
    direct_links: bool | None

    def shares(self) -> dict[str, int]:
        """How many nodes each activation gets."""
        count, shares = len(self.activations), dict.fromkeys(self.activations, 0)
        for i, activation in enumerate(self.activations):
            shares[activation] += (self.n_hidden + count - 1 - i) // count
        return {activation: size for activation, size in shares.items() if size}
