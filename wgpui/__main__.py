import sys

from wgpui.cli import main

sys.exit(main())
