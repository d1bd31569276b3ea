"""The CPU's kernels and threads: native/cpu, loaded through ctypes on first use."""

from greenroom.native.dequantize import dequantize_rows
from greenroom.native.pool import Pool, supported_isas

__all__ = ["Pool", "dequantize_rows", "supported_isas"]
