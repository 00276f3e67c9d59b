# Binds $1 over $2, and notes how to undo that.
undo() { { cat; cat /dev/.coppice/undo 2>/dev/null || :; } >/dev/.coppice/next; mv /dev/.coppice/next /dev/.coppice/undo; }
make() {
    [ ! -e "$1" ] || return 0
    make "$(dirname "$1")" folder
    if [ "$2" = folder ]; then mkdir "$1"; else : >"$1"; fi
    echo "$2 $1" | undo
}
[ -e "$1" ] || mkdir -p -m 1777 "$1"
if [ -d "$1" ]; then make "$2" folder; else make "$2" file; fi
mount --bind "$1" "$2"
echo "mount $2" | undo
