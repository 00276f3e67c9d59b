# After a boot: shows the root disk at $1 without what is mounted on it, and marks the files that
# the boot added. $2 has the disk as it was before. Both are in /dev/.coppice, which is in memory.
mkdir "$1"
mount --bind / "$1"
mount --make-private "$1"
/proc/1/exe copy mark "$1" "$2"
