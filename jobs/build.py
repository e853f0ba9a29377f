"""A build on the cluster that runs this script. It takes the arguments of `patchweave build`.

ray job submit --working-dir jobs -- python build.py s3://bucket/photos -o s3://bucket/dataset
"""

import sys

from patchweave.cli.main import main

sys.argv[1:] = ["build", "--ray", "auto", *sys.argv[1:]]
main()
