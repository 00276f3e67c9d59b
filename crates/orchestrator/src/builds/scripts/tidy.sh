# After a command: undoes its mounts, and keeps the folders that it made in /run, which is in memory.
touch /run/coppice-undo
while read -r kind path; do
    case $kind in
        mount) umount -l "$path" ;;
        file) rm -f "$path" ;;
        folder) rmdir "$path" 2>/dev/null || : ;;
    esac
done </run/coppice-undo
rm -rf /run/coppice-undo /run/coppice-secret-* /.coppice-mounts
mkdir -p /run/coppice-root
mountpoint -q /run/coppice-root || mount --bind / /run/coppice-root
cd /run
find . -mindepth 1 -maxdepth 3 -xdev -name 'coppice-*' -prune -o -type d -print |
    cpio -o -H newc 2>/dev/null | (cd coppice-root/run && cpio -i -d 2>/dev/null) || :
