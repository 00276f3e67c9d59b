# Stand-ins for images of public registries. Each has only what deploy/ relies on.
FROM debian:bookworm-slim AS pause
ENTRYPOINT ["sleep", "infinity"]

FROM debian:bookworm-slim AS postgres
RUN mkdir /etc/postgresql-common \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql-15
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
COPY postgres.sh /usr/local/bin/docker-entrypoint.sh
STOPSIGNAL SIGINT

FROM debian:bookworm-slim AS seaweedfs
COPY weed /usr/bin/
COPY seaweedfs.sh /entrypoint.sh
