"""How many of a short prompt's missing experts PCIe and the CPU each take in a turn: guided self-scheduling."""

_TURNS_LEFT = 3  # both take less towards a layer's end, so that they end together
_FEW_BYTES, _FEW_EXPERTS = 16 * 2**20, 10  # Python would take longer to share less than that saves
_LEAST_PCIE_SHARE = 0.15  # it gets less in layers where it is busy with the experts that only the GPU can run
_DECAY = 0.5  # a layer


class PrefillSplit:
    """Each side's turn follows its share of the last layers, so that the two last about as long at any speeds."""

    def __init__(self, expert_bytes: int) -> None:
        self._few = min(_FEW_BYTES / expert_bytes, _FEW_EXPERTS)
        self._least, self._most, self._is_shared = 0.0, 0, False
        self._on_pcie, self._on_cpu = 1.0, 2.0  # a first guess that a slow link can afford

    def begin(self, experts: int, slots: int) -> None:
        """A layer with so many that either could take. PCIe takes a few at once, but of more, its first turns must
        leave the CPU some. With few `slots` to copy into, the CPU's turns must be short, or PCIe would idle."""
        self._is_shared = experts > self._few
        self._least, self._most = min(self._few, experts / _TURNS_LEFT), slots

    def for_pcie(self, left: int) -> int:
        return self._turn(self._pcie_share, left) if self._is_shared else left

    def for_cpu(self, left: int) -> int:
        return self._turn(1 - self._pcie_share, left)

    def end(self, on_pcie: int, on_cpu: int) -> None:
        """What each got through in the layer."""
        if self._is_shared:
            self._on_pcie, self._on_cpu = _DECAY * self._on_pcie + on_pcie, _DECAY * self._on_cpu + on_cpu

    @property
    def _pcie_share(self) -> float:
        return max(self._on_pcie / (self._on_pcie + self._on_cpu), _LEAST_PCIE_SHARE)

    def _turn(self, share: float, left: int) -> int:
        both = min(max(left / _TURNS_LEFT, self._least), self._most)
        return min(max(round(both * share), 1), left)
