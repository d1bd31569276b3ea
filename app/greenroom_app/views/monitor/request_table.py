"""The table of recent requests, from the chat and from other programs alike."""

from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem

from greenroom_app.state.engine.api_client import Json
from greenroom_app.views.monitor.stats_text import REQUEST_HEADINGS, request_cells

ROW_HEIGHT = 30
ROWS_IN_VIEW = 8
ROUTE = 1


class RequestTable(QTableWidget):
    def __init__(self) -> None:
        super().__init__(0, len(REQUEST_HEADINGS))
        self._requests: Sequence[Json] = ()
        self.setAccessibleName("Recent requests, newest first")
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.setCornerButtonEnabled(False)
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setFixedHeight(ROW_HEIGHT)
        header.setHighlightSections(False)
        header.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        header.setSectionResizeMode(ROUTE, QHeaderView.ResizeMode.Fixed)
        header.resizeSection(ROUTE, 170)
        for at, heading in enumerate(REQUEST_HEADINGS):
            self.setHorizontalHeaderItem(at, _item(heading, at))

    def show_requests(self, requests: Sequence[Json]) -> None:
        if requests == self._requests:
            return
        self._requests = requests
        self.setRowCount(len(requests))
        for line, request in enumerate(reversed(requests)):
            for at, text in enumerate(request_cells(request)):
                self.setItem(line, at, _item(text, at))
        self.setFixedHeight((min(len(requests), ROWS_IN_VIEW) + 1) * ROW_HEIGHT)


def _item(text: str, place: int) -> QTableWidgetItem:
    item = QTableWidgetItem(text)
    side = Qt.AlignmentFlag.AlignLeft if place <= ROUTE else Qt.AlignmentFlag.AlignRight
    item.setTextAlignment(side | Qt.AlignmentFlag.AlignVCenter)
    return item
