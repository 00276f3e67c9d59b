#!/bin/sh
# Three trials of one task, forked from one prepared sandbox. Harbor's oracle agent runs the task's
# own solution, so no model is needed. First: pip install ./integrations/harbor
exec harbor run --path "$(dirname "$0")/task" --env coppice_harbor:Coppice \
    --agent oracle --n-attempts 3 "$@"
