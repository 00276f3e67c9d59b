#!/bin/sh
# mmdebstrap's last hook. Runs on the host, with the new root file system in $1.
set -eu
root=$1

# Packages that are wanted for their files alone. apt checks them against the signed index.
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
kernel=$(apt-cache depends "$KERNEL_PACKAGE" | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
[ -n "$kernel" ] || { echo "the mirror has no $KERNEL_PACKAGE" >&2; exit 1; }
cd "$WORK"
apt-get -o APT::Sandbox::User=root download "$kernel" bash-static busybox-static
mv linux-image-*.deb kernel.deb
dpkg-deb --fsys-tarfile bash-static_*.deb | tar -xO --wildcards '*/bin/bash-static' >bash
dpkg-deb --fsys-tarfile busybox-static_*.deb | tar -xO --wildcards '*/bin/busybox' >busybox
unset APT_CONFIG
cd "$root"

# Every command of the SDKs starts a login shell, so these scripts print nothing and start no
# process. They also keep the PATH that they were given.
cat >etc/profile <<'EOF'
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ]; then . /etc/bash.bashrc; fi
EOF
cat >etc/skel/.profile <<'EOF'
PATH=$HOME/.local/bin:$PATH
if [ -n "${BASH-}" ] && [ -r ~/.bashrc ]; then . ~/.bashrc; fi
EOF
cat >etc/skel/.bashrc <<'EOF'
# Read by every login shell, interactive or not.
EOF
rm etc/skel/.bash_logout
cp etc/skel/.profile etc/skel/.bashrc root/

chroot . useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
# Without !fqdn, sudo waits for DNS to resolve the host name.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user

# A sandbox is disposable, so pip may install beside Debian's packages.
printf '[global]\nbreak-system-packages = true\n' >etc/pip.conf

# Nothing of the machine that built the image stays in it.
rm -f etc/resolv.conf etc/hostname etc/hosts etc/apt/sources.list etc/apt/sources.list.d/*
: >etc/resolv.conf
echo sandbox >etc/hostname
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >etc/hosts
cat >etc/apt/sources.list <<'EOF'
deb http://deb.debian.org/debian bookworm main
deb http://deb.debian.org/debian-security bookworm-security main
EOF
rm -f etc/apt/apt.conf.d/99mmdebstrap
echo 'Acquire::Languages "none";' >etc/apt/apt.conf.d/99no-translations
find var/lib/apt/lists var/log -type f -delete

# The first packages are unpacked before dpkg's filters apply.
find usr/share/doc -mindepth 2 ! -type d ! -name copyright -delete
rm -rf usr/share/info/* usr/share/locale/*/
find usr/share/man ! -type d -delete
