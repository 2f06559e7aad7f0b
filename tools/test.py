"""`mmseg-boundary test`, where MMSeg's users look for it."""

import sys

from mmseg_boundary.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
