# Part of the same hook: packs the tools that SDK builds add to an image which lacks them. Each runs
# through Debian's own loader and libraries, so it works whatever C library the image has, or none.
home=/usr/lib/coppice
kit=$WORK/toolkit$home
mkdir -p "$kit/bin" "$kit/lib" "$kit/libexec"
cp -a usr/lib/git-core usr/share/git-core/templates etc/ssl/certs/ca-certificates.crt "$kit"
find "$kit/git-core" -type f -size +500k -delete

# wrap PROGRAM WRAPPER [SHELL LINE]
wrap() {
    for library in $(chroot . ldd "$1" | grep -o '/[^ ]*'); do
        chroot . cat "$library" >"$kit/lib/${library##*/}"
    done
    chroot . cat "$1" >"$kit/libexec/${1##*/}"
    chmod 755 "$kit"/lib/ld-linux*
    rm -f "$kit/$2"
    cat >"$kit/$2" <<EOF
#!/.coppice/bin/sh
${3-}
exec $home/lib/$(basename "$kit"/lib/ld-linux*) --library-path $home/lib --argv0 "\$0" $home/libexec/${1##*/} "\$@"
EOF
    chmod 755 "$kit/$2"
}
wrap /usr/bin/curl bin/curl
wrap /usr/bin/pgrep bin/pgrep
wrap /bin/ss bin/ss
wrap /usr/lib/git-core/git-remote-http git-core/git-remote-http
wrap /usr/bin/git git-core/git \
    "export GIT_EXEC_PATH=$home/git-core GIT_TEMPLATE_DIR=$home/templates PAGER=\${PAGER-cat}"
ln -s ../git-core/git "$kit/bin/git"
tar -C "$WORK/toolkit" -cf "$WORK/toolkit.tar" --sort=name --mtime=@0 "${home#/}"
