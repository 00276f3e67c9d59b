# Prints something if the image lacks any of the toolkit.
for tool in curl git pgrep ss; do
    [ -n "$(ls /usr/lib/coppice/bin/$tool /usr/bin/$tool /usr/sbin/$tool /bin/$tool /sbin/$tool 2>/dev/null)" ] || echo $tool
done
[ -s /etc/ssl/certs/ca-certificates.crt ] || echo certificates
