"""Whether a TCP port is in use on this PC."""

from contextlib import suppress

import psutil

_EVERY_ADDRESS = ("", "0.0.0.0", "::")


def is_taken(host: str, port: int) -> bool:
    """Binding does not tell: Windows lets one program have a port on every address, and another on one of them."""
    wanted = "127.0.0.1" if host == "localhost" else host
    with suppress(psutil.Error, OSError):
        listening = [each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        hosts = {address[0] for address in listening if address and address[1] == port}
        return bool(hosts and (wanted in _EVERY_ADDRESS or hosts & {wanted, *_EVERY_ADDRESS}))
    return False
