# Unpacks the tar on its input in the folder $1. $2 is set if that makes /bin a link.
if [ -n "$2" ] && [ ! -L /bin ]; then
    # In an image that has no /bin, the boot made one for its shells.
    for link in /bin/sh /bin/bash; do
        case $(readlink $link) in /.coppice/* | /usr/bin/*sh) rm $link ;; esac
    done
    rmdir /bin || :
fi
# A file cannot be replaced while another is mounted on it, so those mounts step aside.
covered=$(awk '$2 ~ "^/etc/[a-z.-]+$" { print $2 }' /proc/mounts)
for path in $covered; do
    touch "/dev/.coppice/${path##*/}"
    mount --bind "$path" "/dev/.coppice/${path##*/}"
    umount -l "$path"
done
tar -x --numeric-owner -C "$1"
for path in $covered; do
    if [ -f "$path" ] && [ ! -L "$path" ]; then mount --bind "/dev/.coppice/${path##*/}" "$path"; fi
    umount -l "/dev/.coppice/${path##*/}"
done
