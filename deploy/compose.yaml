# A cluster on one Linux host. docs/deployment.md says how to start it.
name: coppice

x-catalog: &catalog
  COPPICE_CATALOG: postgres://coppice:${POSTGRES_PASSWORD:?}@postgres/coppice

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: coppice
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?}

x-ready: &ready
  test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/ready"]
  interval: 5s
  start_period: 2m

# When the host shuts down, Docker stops all containers at once. This runs a server that a drain
# needs, and holds back the signal $0 until the node has let go of the lock that it drains under.
x-outlast-drain: &outlast-drain |
  "$$@" &
  trap 'sleep 3; flock /run/drain true; kill -s "$$0" $$!; wait $$!; exit $$?' TERM INT
  wait $$!

x-node: &node
  image: coppice:0.1.0
  pull_policy: never
  privileged: true
  # Each VM gets a cgroup of its own, which v2 does not allow below a container's.
  cgroup: host
  environment:
    <<: [*catalog, *s3-keys]
    COPPICE_API_KEY: ${COPPICE_API_KEY:?}
    COPPICE_STORE: s3://coppice?endpoint=http://s3:8333
    COPPICE_NODE_NAME: node
    COPPICE_ADVERTISE: https://node:8443
    COPPICE_TLS_LISTEN: 0.0.0.0:8443
    COPPICE_LISTEN: 127.0.0.1:8000
    COPPICE_ENGINE: ${COPPICE_ENGINE:-firecracker}
    # New ublk devices would not appear in the container's /dev.
    COPPICE_BLOCK: fuse
  volumes:
    - node:/var/lib/coppice
    - drain:/run/drain

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    # After SIGTERM, PostgreSQL would wait for its clients to leave.
    entrypoint: [sh, -c, *outlast-drain, INT, docker-entrypoint.sh]
    command: [postgres]
    stop_grace_period: 16m
    environment:
      POSTGRES_USER: coppice
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - drain:/run/drain
    healthcheck:
      # By TCP, since the server that first makes the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, coppice]
      interval: 5s
      start_period: 1m

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [sh, -c, *outlast-drain, TERM, /entrypoint.sh]
    stop_grace_period: 16m
    # The master, volume and filer servers ask for no key, so they stay on loopback.
    command: >-
      server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumePreallocate=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    volumes:
      - s3:/data
      - drain:/run/drain

  bucket:
    image: coppice:0.1.0
    pull_policy: never
    environment: *s3-keys
    entrypoint: [sh, -c]
    command:
      - |
        bucket() {
          curl --fail --silent --show-error --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused \
            --aws-sigv4 aws:amz:us-east-1:s3 --user "$$AWS_ACCESS_KEY_ID:$$AWS_SECRET_ACCESS_KEY" \
            --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$$@" http://s3:8333/coppice
        }
        bucket --head || bucket --request PUT
    depends_on: [s3]

  # A self-signed certificate for the gateway, unless the volume has one that is still valid.
  certificate:
    image: coppice:0.1.0
    pull_policy: never
    environment:
      NAMES: ${TLS_NAMES:-DNS:localhost,IP:127.0.0.1,DNS:*.coppice.localhost}
    entrypoint: [sh, -ec]
    command:
      - |
        openssl x509 -in /tls/tls.crt -noout -checkend 0 2>/dev/null ||
          openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 825 \
            -subj /CN=Coppice -addext "subjectAltName=$$NAMES" -addext basicConstraints=CA:FALSE \
            -addext extendedKeyUsage=serverAuth -keyout /tls/tls.key -out /tls/tls.crt
        chown 65534 /tls/tls.key
    volumes:
      - tls:/tls

  setup:
    <<: *node
    command: [setup]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  node:
    <<: *node
    restart: unless-stopped
    # VMs end with the container, so SIGTERM starts a drain. A pre_stop hook would miss
    # `docker stop`, and would be killed when the drained node exits.
    entrypoint: [tini, --, sh, -c]
    command:
      - |
        coppice serve &
        stop() {
          exec 9</run/drain && flock 9
          coppice drain "$$COPPICE_NODE_NAME" --grace 14m || coppice drain || kill $$!
          wait $$!
          exit $$?
        }
        trap stop TERM
        wait $$!
    stop_grace_period: 15m
    healthcheck: *ready
    depends_on:
      setup: {condition: service_completed_successfully}
      # So that Compose stops them after the node.
      postgres: {condition: service_healthy}
      s3: {condition: service_started}

  gateway:
    image: coppice:0.1.0
    pull_policy: never
    restart: unless-stopped
    command: [gateway]
    user: "65534:65534"
    read_only: true
    cap_drop: [ALL]
    environment:
      <<: *catalog
      COPPICE_LISTEN: 127.0.0.1:8000
      COPPICE_TLS_LISTEN: 0.0.0.0:8443
      COPPICE_TLS_CERT: /tls/tls.crt
      COPPICE_TLS_KEY: /tls/tls.key
    volumes:
      - tls:/tls:ro
    ports:
      - ${PUBLISH:-127.0.0.1:8443}:8443
    healthcheck: *ready
    depends_on:
      certificate: {condition: service_completed_successfully}
      setup: {condition: service_completed_successfully}

volumes:
  drain:
  node:
  postgres:
  s3:
  tls:
