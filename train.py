"""`accelerate launch train.py --dataset mosei`. The same as `hf-camib train`; `--help` lists the flags."""

import sys

from hf_camib_command import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
