# A Ray cluster that is already running, with Burnish on each node. Its token is in RAY_AUTH_TOKEN.
# Status: run, with two nodes on one machine.
format: 1
kind: ray
address: http://127.0.0.1:8265
storage: {path: /shared}
