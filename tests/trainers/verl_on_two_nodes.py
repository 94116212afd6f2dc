"""examples/trainers/with_verl.py, on two nodes that each claim one GPU."""

import os
import sys
from unittest.mock import patch

import with_verl
from nodes import several_nodes

if __name__ == "__main__":
    os.environ.update(VERL_PLATFORM="cpu", TRANSFER_QUEUE_ENABLE="1")  # the nodes inherit these
    with several_nodes(2, num_cpus=16, num_gpus=1), patch.object(with_verl, "start_ray"):
        with_verl.main(sys.argv[1:])
