"""Starts the web UI, or runs a command: `python app.py --help`."""

import sys
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).resolve().parent / source_root) for source_root in ("kernels", "models")]

if __name__ == "__main__":
    from wgpui.cli import main

    sys.exit(main())
