"""`python -m keras_bigdata`."""

import sys

from keras_bigdata.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
