# After a command: undoes its mounts.
touch /dev/.coppice/undo
while read -r kind path; do
    case $kind in
        mount) umount -l "$path" ;;
        file) rm -f "$path" ;;
        folder) rmdir "$path" 2>/dev/null || : ;;
    esac
done </dev/.coppice/undo
rm -rf /dev/.coppice/undo /dev/.coppice/memory-* /.coppice-mounts
