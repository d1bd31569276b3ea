"""One window for each data folder: a second launch raises the first."""

import ctypes
import hashlib
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import QLockFile, QObject, Signal
from PySide6.QtNetwork import QLocalServer, QLocalSocket

from greenroom.errors import UserError

PATIENCE_SECONDS = 45  # longer than a closed window waits for its engine
STEP_MS = 200
ANY_PROCESS = -1


class SingleInstance(QObject):
    """The lock says who owns the folder. The local socket carries nothing: a connection is the whole message."""

    called = Signal()

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._home = home
        self._name = "greenroom-" + hashlib.sha256(os.fsencode(home.resolve())).hexdigest()[:16]
        self._lock = QLockFile(str(home / "app.lock"))
        self._lock.setStaleLockTime(0)  # stale only once its owner has died
        self._server = QLocalServer(self)
        self._server.setSocketOptions(QLocalServer.SocketOption.UserAccessOption)
        self._server.newConnection.connect(self._answer)

    def claim(self) -> bool:
        """False if another app has the folder, and has been asked to come forward. It waits for one that is closing."""
        with suppress(OSError):
            self._home.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._lock.tryLock(0):
            if self._lock.error() != QLockFile.LockError.LockFailedError:
                return True  # a folder that cannot be written is no reason not to open
            if self._call():
                return False
            if time.monotonic() > deadline:
                raise UserError("Greenroom is already running, but its window does not answer. End it, and try again.")
            time.sleep(STEP_MS / 1000)
        QLocalServer.removeServer(self._name)  # left by an app that was killed
        self._server.listen(self._name)
        return True

    def stop_answering(self) -> None:
        self._server.close()

    def release(self) -> None:
        self._lock.unlock()

    def _call(self) -> bool:
        if sys.platform == "win32":  # only the program that the user has just started may hand over the foreground
            ctypes.windll.user32.AllowSetForegroundWindow(ANY_PROCESS)
        caller = QLocalSocket()
        caller.connectToServer(self._name)
        return caller.waitForConnected(STEP_MS)

    def _answer(self) -> None:
        while self._server.hasPendingConnections():
            self._server.nextPendingConnection().deleteLater()
        self.called.emit()
