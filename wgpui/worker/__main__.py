import sys

from wgpui.worker.process import main

if __name__ == "__main__":
    sys.exit(main())
