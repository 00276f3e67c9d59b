# Makes the account $1, with a home and a group of its name, unless there is one.
has() { cut -d: -f"$2" "$1" | grep -qxF -- "$3"; }
add() { [ -z "$(tail -c 1 "$1")" ] || echo >>"$1"; echo "$2" >>"$1"; }
! has /etc/passwd 1 "$1" || exit 0
id=1000
while has /etc/passwd 3 $id || has /etc/group 3 $id; do id=$((id + 1)); done
has /etc/group 1 "$1" || add /etc/group "$1:x:$id:"
gid=$(awk -F: -v name="$1" '$1 == name { print $3; exit }' /etc/group)
password='*'
if [ -e /etc/shadow ]; then
    password=x
    has /etc/shadow 1 "$1" || add /etc/shadow "$1:*:::::::"
fi
add /etc/passwd "$1:$password:$id:$gid::/home/$1:/bin/bash"
if [ ! -e "/home/$1" ]; then
    mkdir -p "/home/$1"
    [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$1"
    chown -hR "$id:$gid" "/home/$1"
fi
