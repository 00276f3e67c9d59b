#!/bin/sh
# Three trials of one task, forked from one prepared sandbox and each verified in a clean room.
# Harbor's oracle agent runs the task's own solution, so no model is needed.
# First: pip install './python[harbor]'
exec harbor run --path "$(dirname "$0")/task" --env coppice_harbor:Coppice \
    --verifier coppice_harbor:CleanRoom --verifier-kwarg carry=/app/answer \
    --agent oracle --n-attempts 3 "$@"
