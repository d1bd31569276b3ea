"""How many of a short prompt's missing experts PCIe and the CPU each take in a turn: guided self-scheduling."""

_TURNS_LEFT = 3  # both take less towards a layer's end, so that they end together
_LEAST_BYTES = 16 * 2**20  # of both turns together. Python would take longer to start smaller ones than they last
_DECAY = 0.5  # a layer


class PrefillSplit:
    """Each side's turn follows its share of the last layers, so that the two last about as long at any speeds."""

    def __init__(self, expert_bytes: int) -> None:
        self._expert_bytes, self._least, self._most = expert_bytes, 0.0, 0
        self._on_pcie, self._on_cpu = 1.0, 2.0  # a first guess that a slow link can afford

    def begin(self, experts: int, slots: int) -> None:
        """A layer with so many that either could take. However few, PCIe's first turns must leave the CPU some. With
        few `slots` to copy into, the CPU's turns must be short too, or PCIe would idle through them."""
        self._least, self._most = min(_LEAST_BYTES / self._expert_bytes, experts / _TURNS_LEFT), slots

    def for_pcie(self, left: int) -> int:
        return self._turn(self._on_pcie, left)

    def for_cpu(self, left: int) -> int:
        return self._turn(self._on_cpu, left)

    def end(self, on_pcie: int, on_cpu: int) -> None:
        """What each got through in the layer."""
        if on_pcie + on_cpu:
            self._on_pcie, self._on_cpu = _DECAY * self._on_pcie + on_pcie, _DECAY * self._on_cpu + on_cpu

    def _turn(self, own: float, left: int) -> int:
        both = min(max(left / _TURNS_LEFT, self._least), self._most)
        return min(max(round(both * own / (self._on_pcie + self._on_cpu)), 1), left)
