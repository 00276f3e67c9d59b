# Laid over deploy/compose.yaml, to which the paths are relative.
services:
  setup: &node
    env_file: ../tests/deploy/settings/node.env
  node: *node
