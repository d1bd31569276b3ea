"""Keeps KV cache pages and recurrent checkpoints, so that a prompt reuses the prefix of an earlier one."""
