#!/bin/sh
# Installs the package from an sdist, a wheel and a git URL, and runs each outside the checkout.
# Takes a Python that has the dependencies and `build`, and a wheel.
set -eu
python=$1 wheel=$2 checkout=$(pwd) place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
"$python" -m build --sdist --outdir "$place" >/dev/null
cd "$place"
for source in "$place"/*.tar.gz "$wheel" "git+file://$checkout"; do
    rm -rf site
    "$python" -m pip install -q --no-deps --no-cache-dir --target site "$source"
    export PYTHONPATH="$place/site"
    "$python" -c "from rollout_engine import _native; assert _native.__file__.startswith('$place')"
    site/bin/rollout-engine generate --model HuggingFaceTB/SmolLM2-135M-Instruct --seed 0 -n 2 \
        --prompts "$checkout/examples/prompts.jsonl" --max-new-tokens 8 >>rollouts.jsonl
    echo "runs: $source"
    unset PYTHONPATH
done
# Each prompt's line three times, bit for bit.
test "$(sort rollouts.jsonl | uniq -c | awk '{print $1}' | sort -u)" = 3

"$python" -m zipfile -e "$wheel" unpacked
for pair in Nehalem:portable Haswell:avx2; do
    qemu-x86_64 -cpu "${pair%:*}" "$python" "$checkout/tests/on_older_processor.py" \
        unpacked/rollout_engine "${pair#*:}" 2>qemu.log || { cat qemu.log; exit 1; }
done
