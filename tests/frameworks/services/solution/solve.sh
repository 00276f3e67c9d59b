#!/bin/bash
curl -fsS http://store:8080/numbers.txt | awk '{ sum += $1 } END { print sum }' >answer
