#!/usr/bin/env bash
# Usage: dist_test.sh CONFIG CHECKPOINT PROCESSES [arguments of test.py]
# Across nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
tools=$(dirname "$0")
PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    --nproc_per_node="${3:?give CONFIG CHECKPOINT PROCESSES}" \
    "$tools/test.py" "$1" "$2" --launcher pytorch "${@:4}"
