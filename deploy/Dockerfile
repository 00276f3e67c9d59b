# One image for nodes, gateways and the client. From the repository's root:
#   docker build --file deploy/Dockerfile --tag coppice:0.1.0 .
FROM rust:1.95-bookworm AS build
# The build fetches the dashboard's terminal with npm.
COPY --from=node:22-bookworm-slim /usr/local /usr/local
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package coppice

FROM debian:bookworm-slim
RUN case $(dpkg --print-architecture) in arm64) qemu=arm ;; *) qemu=x86 ;; esac \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl debian-archive-keyring gpgv mmdebstrap mount nftables openssl \
        "qemu-system-$qemu" tini util-linux xz-utils \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/coppice /usr/local/bin/
ENV COPPICE_LISTEN=0.0.0.0:8000
EXPOSE 8000
# The block daemon detaches from the node, so process 1 has to reap it.
ENTRYPOINT ["tini", "--", "coppice"]
CMD ["serve"]
