import sys

from rollout_engine import RolloutEngineError
from rollout_engine.adapters.openrlhf.launcher import launch

try:
    launch(sys.argv[1:])
except RolloutEngineError as error:
    sys.exit(f"error: {error}")
