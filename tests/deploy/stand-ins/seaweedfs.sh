#!/bin/sh
command=$1
shift
exec weed -logtostderr=true "$command" -dir=/data -volume.max=0 -master.volumeSizeLimitMB=1024 "$@"
