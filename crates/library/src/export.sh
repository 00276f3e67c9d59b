# Writes a tar of the files on the disk at /mnt/disk. Its first byte is a flag, and no part of it:
#   +  the tar has what differs from the image at /mnt/image, which that disk began as
#   =  the tar has every file, since there is no such image or a file of it has been deleted
set -o pipefail
export PATH=/usr/bin:/bin LC_ALL=C

# The swap files lie in /.coppice. Linux gives an inode a new ctime at every change.
list() { (cd "$1" && find . -path './.coppice/*' -prune -o -printf '%i,%C@,%s %p\0' | sort -z); }
names() { cut -z -d ' ' -f 2- | sort -z; }

cd /tmp
list /mnt/disk >disk
: >image
[ ! -d /mnt/image ] || list /mnt/image >image
names <disk >disk.names
names <image | comm -z -23 - disk.names >deleted
if [ -s image ] && [ ! -s deleted ]; then printf +; else printf =; : >image; fi

comm -z -13 image disk | names | tar --create --directory /mnt/disk --format pax --numeric-owner \
    --sparse --xattrs --xattrs-include '*' --warning no-file-ignored --no-recursion --null --files-from -
