# Gives an image what E2B's templates have. It runs as root, after the toolkit is in place.
mkdir -p /code /usr/local /etc/sudoers.d /usr/lib/coppice/bin
chmod -R a+rwX /code /usr/local
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
if [ ! -e /usr/bin/sudo ] && [ ! -e /bin/sudo ]; then
    cp /proc/1/exe /usr/lib/coppice/bin/sudo
    chmod 4755 /usr/lib/coppice/bin/sudo
fi
if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then
    mkdir -p /etc/ssl/certs
    cp /usr/lib/coppice/ca-certificates.crt /etc/ssl/certs
fi
home=$(awk -F: '$1 == "user" { print $6 }' /etc/passwd)
if [ -d "$home" ] && [ -d /etc/skel ] && [ -z "$(ls -A "$home")" ]; then
    cp -R /etc/skel/. "$home"
    chown -R user: "$home"
fi
