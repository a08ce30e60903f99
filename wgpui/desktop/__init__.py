"""The app's own window, and its entry among the desktop's programs."""

from pathlib import Path

ICON = Path(__file__).with_name("icon.ico")
