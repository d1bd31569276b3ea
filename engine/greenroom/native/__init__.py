"""The CPU's kernels and threads: native/cpu, loaded through ctypes on first use."""

from greenroom.native.dequantize import dequantize_rows
from greenroom.native.experts import ExpertService, mailbox_bytes
from greenroom.native.pool import Pool, supported_isas

__all__ = ["ExpertService", "Pool", "dequantize_rows", "mailbox_bytes", "supported_isas"]
