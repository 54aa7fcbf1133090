"""The entry point for `python -m launcher`."""

import os
import sys

from launcher.installation import INSTALL_ROOT

if __name__ == "__main__":
    # `python -m` puts the working directory first, where the user's own server.py would hide ours.
    if sys.path[0] == os.getcwd() != str(INSTALL_ROOT):
        del sys.path[0]
    from launcher.cli.main import main

    main()
