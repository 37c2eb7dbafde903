"""Passes a tensor through every task of a cluster: python check.py [CLUSTER_FILE].

Without a file the cluster is the environment's, as in a Slurm job. FARHAND_CREDENTIALS names the TLS credentials.
"""

import sys

import farhand as fh

# The timeout leaves a scheduler time to start the workers.
with fh.connect(sys.argv[1] if len(sys.argv) > 1 else None, timeout=300) as ctx:
    devices = [device for device in ctx.devices("CPU:0") if device.job != "client"]
    visits = fh.zeros(())
    for device in devices:
        visits = visits.to_device(device) + 1
    assert visits.item() == len(devices)
    print(f"A tensor passed through all {len(devices)} tasks.")
