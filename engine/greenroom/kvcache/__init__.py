"""Holds a sequence's KV pages and recurrent state, so that a prompt reuses the prefix of an earlier one."""
