"""VRAM whose end can be unmapped and mapped again, while its addresses, and so the CUDA graphs, stay valid."""

from cuda.bindings import driver

from greenroom.backends.cuda.launch import ceil_div
from greenroom.backends.cuda.status import checked

_PIECE_BYTES = 32 * 2**20


class ElasticMemory:
    """A range of addresses, backed from its start in pieces. Nothing on the GPU may be using a piece that goes."""

    def __init__(self, size: int) -> None:
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = checked(driver.cuMemGetAllocationGranularity(self._kind, least))
        self._most, self._mapped = ceil_div(size, page) * page, 0
        self.address = int(checked(driver.cuMemAddressReserve(self._most, 0, 0, 0)))

    def resize(self, size: int) -> int:
        """Says how much is mapped: at least `size`, unless the VRAM is full."""
        wanted = min(ceil_div(size, _PIECE_BYTES) * _PIECE_BYTES, self._most)
        while self._mapped > wanted:
            start = (self._mapped - 1) // _PIECE_BYTES * _PIECE_BYTES
            checked(driver.cuMemUnmap(self.address + start, self._mapped - start))
            self._mapped = start
        while self._mapped < wanted and self._map(min(_PIECE_BYTES, wanted - self._mapped)):
            pass
        return self._mapped

    def free(self) -> None:
        self.resize(0)
        checked(driver.cuMemAddressFree(self.address, self._most))

    def _map(self, size: int) -> bool:
        status, handle = driver.cuMemCreate(size, self._kind, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return False
        at = self.address + self._mapped
        checked(driver.cuMemMap(at, size, 0, checked((status, handle)), 0))
        checked(driver.cuMemRelease(handle))  # the memory now lasts as long as its mapping
        (status,) = driver.cuMemSetAccess(at, size, [self._access], 1)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # for the page tables
            checked(driver.cuMemUnmap(at, size))
            return False
        checked((status,))
        self._mapped += size
        return True
