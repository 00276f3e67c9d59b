#!/bin/bash
[ "$(cat /app/answer)" = 42 ]
echo $((1 - $?)) >/logs/verifier/reward.txt
