# Three workers and a client, on a network of their own. No port is published.
name: farhand

x-member: &member
  image: farhand:local
  pull_policy: never
  # A secret from a file keeps its owner and its mode 0600, so the containers run as that owner.
  user: ${FARHAND_USER:?set it to the id of the user who owns cluster.pem}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  environment:
    FARHAND_CREDENTIALS: /run/secrets/cluster.pem
  secrets: [cluster.pem]
  configs:
    - {source: cluster, target: /etc/farhand/cluster.toml}

x-worker: &worker
  <<: *member
  restart: unless-stopped
  mem_limit: 2g

services:
  ps-0:
    <<: *worker
    command: farhand worker --cluster /etc/farhand/cluster.toml --job ps --task 0 --data-port 7001 --memory-limit 1.5GiB
  worker-0:
    <<: *worker
    command: farhand worker --cluster /etc/farhand/cluster.toml --job worker --task 0 --data-port 7001 --memory-limit 1.5GiB
  worker-1:
    <<: *worker
    command: farhand worker --cluster /etc/farhand/cluster.toml --job worker --task 1 --data-port 7001 --memory-limit 1.5GiB
  client:
    <<: *member
    command: python /opt/farhand/check.py /etc/farhand/cluster.toml
    depends_on: [ps-0, worker-0, worker-1]

configs:
  cluster: {file: ./cluster.toml}

secrets:
  cluster.pem: {file: ./cluster.pem}
