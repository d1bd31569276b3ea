"""Light and dark looks. Widgets name a role; the colours are all here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from PySide6.QtCore import QObject, Qt
from PySide6.QtGui import QColor, QIcon, QPalette
from PySide6.QtWidgets import QApplication

from greenroom_app.state.settings.store import SettingsStore

RESOURCES = Path(__file__).parents[2] / "resources"
TEXT_PIXELS = 14
SCHEMES = {"system": Qt.ColorScheme.Unknown, "light": Qt.ColorScheme.Light, "dark": Qt.ColorScheme.Dark}


@dataclass(frozen=True)
class Colours:
    page: str
    panel: str
    raised: str
    sunken: str
    line: str
    text: str
    muted: str
    faint: str  # of what is disabled
    accent: str
    on_accent: str
    accent_wash: str
    accent_pale: str  # beside the accent, in a picture
    warning: str
    danger: str
    warning_wash: str
    # Where experts ran. The cache has the accent.
    foresight: str
    pcie: str
    cpu: str


LIGHT = Colours(
    page="#ffffff",
    panel="#f6f7f6",
    raised="#ffffff",
    sunken="#edf0ee",
    line="#dde2df",
    text="#1a211d",
    muted="#5e6a64",
    faint="#a3aca7",
    accent="#12794f",
    on_accent="#ffffff",
    accent_wash="#e4f3eb",
    accent_pale="#7cc3a1",
    warning="#96600a",
    danger="#bb3428",
    warning_wash="#fdf3df",
    foresight="#2f72d0",
    pcie="#9a5bc9",
    cpu="#d98a1f",
)
DARK = Colours(
    page="#151917",
    panel="#101312",
    raised="#1d2220",
    sunken="#272d2a",
    line="#2c3430",
    text="#e5eae7",
    muted="#95a19b",
    faint="#5d6862",
    accent="#4ccb92",
    on_accent="#07251a",
    accent_wash="#1b3329",
    accent_pale="#2c7d59",
    warning="#e6b455",
    danger="#f28b7d",
    warning_wash="#33290f",
    foresight="#6aa9f7",
    pcie="#c198e8",
    cpu="#eda94a",
)


def app_icon() -> QIcon:
    return QIcon(str(RESOURCES / "icon.svg"))


def colours() -> Colours:
    """Those in use, for widgets that paint themselves. They get a `StyleChange` event when the theme changes."""
    return DARK if QApplication.palette().color(QPalette.ColorRole.Window) == QColor(DARK.page) else LIGHT


class Theme(QObject):
    """Dresses the application, in the chosen look or the system's."""

    def __init__(self, application: QApplication) -> None:
        super().__init__(application)
        self._application = application
        self._choice = "system"
        self._applied: Colours | None = None
        application.setStyle("Fusion")
        font = application.font()
        font.setFamilies(["Segoe UI", "Inter", font.family()])
        font.setPixelSize(TEXT_PIXELS)
        application.setFont(font)
        application.styleHints().colorSchemeChanged.connect(self._refresh)
        self._refresh()

    def follow(self, store: SettingsStore) -> None:
        """Wear the stored theme, now and whenever it changes."""
        store.changed.connect(lambda key: self.choose(store.get(key, "system")) if key == "theme" else None)
        self.choose(store.get("theme", "system"))

    def choose(self, choice: str) -> None:
        """`choice` is "system", "light" or "dark"."""
        self._choice = choice
        self._application.styleHints().setColorScheme(SCHEMES[choice])  # for the title bar and native dialogs
        self._refresh()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For building many widgets: under a style sheet, Qt styles each one again for every parent that it gains."""
        sheet = self._application.styleSheet()
        self._application.setStyleSheet("")
        try:
            yield
        finally:
            self._application.setStyleSheet(sheet)

    def _refresh(self) -> None:
        system = self._application.styleHints().colorScheme()
        self.apply(system if self._choice == "system" else SCHEMES[self._choice])

    def apply(self, scheme: Qt.ColorScheme) -> None:
        chosen = DARK if scheme == Qt.ColorScheme.Dark else LIGHT
        if chosen is self._applied:
            return
        self._applied = chosen
        self._application.setStyleSheet("")  # going by way of none takes a fifth of the time
        self._application.setPalette(_palette(chosen))
        files = sorted(RESOURCES.glob("*.qss"), key=lambda path: (path.stem != "style", path.stem))  # the base first
        sheet = Template("\n".join(path.read_text(encoding="utf-8") for path in files))
        shade = "dark" if chosen is DARK else "light"
        self._application.setStyleSheet(sheet.substitute(asdict(chosen), resources=RESOURCES.as_posix(), shade=shade))


def _palette(colours: Colours) -> QPalette:
    """For what a style sheet does not reach: links, plots and Qt's own dialogs."""
    role = QPalette.ColorRole
    palette = QPalette(QColor(colours.raised), QColor(colours.page))
    for colour, roles in (
        (colours.text, (role.WindowText, role.Text, role.ButtonText)),
        (colours.raised, (role.Base,)),
        (colours.sunken, (role.AlternateBase,)),
        (colours.line, (role.Mid,)),
        (colours.muted, (role.PlaceholderText,)),
        (colours.accent, (role.Accent, role.Link, role.Highlight)),
        (colours.on_accent, (role.HighlightedText,)),
    ):
        for each in roles:
            palette.setColor(each, QColor(colour))
    return palette
