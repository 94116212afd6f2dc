#!/bin/sh
# Runs a command that starts Ray where only the loopback interface exists. Left to itself, Ray asks
# the clouds' metadata addresses where it is, unless it finds a ray_bootstrap_config.yaml at home.
set -eu
if ! unshare --user --map-root-user --net true; then
    echo "not run: Ray's tests need a network namespace, and this system refuses to make one" >&2
    exit 77
fi
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
echo '{}' >"$HOME/ray_bootstrap_config.yaml"
export HOME RAY_TMPDIR="$HOME" RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_MODE=disabled
unshare --user --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - "$@"
