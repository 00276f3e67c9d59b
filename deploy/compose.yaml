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
    COPPICE_ADVERTISE: http://node:8000
    # New ublk devices would not appear in the container's /dev.
    COPPICE_BLOCK: fuse
  volumes:
    - node:/var/lib/coppice

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: coppice
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # By TCP, since the server that first makes the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, coppice]
      interval: 5s
      start_period: 1m

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # The master, volume and filer servers ask for no key, so they stay on loopback.
    command: >-
      server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumePreallocate=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    volumes:
      - s3:/data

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
        trap 'coppice drain "$$COPPICE_NODE_NAME" || kill $$!; wait $$!; exit $$?' TERM
        wait $$!
    stop_grace_period: 15m
    healthcheck: *ready
    depends_on:
      setup: {condition: service_completed_successfully}

  gateway:
    image: coppice:0.1.0
    pull_policy: never
    restart: unless-stopped
    command: [gateway]
    user: "65534:65534"
    read_only: true
    cap_drop: [ALL]
    environment: *catalog
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    healthcheck: *ready
    depends_on:
      setup: {condition: service_completed_successfully}

volumes:
  node:
  postgres:
  s3:
