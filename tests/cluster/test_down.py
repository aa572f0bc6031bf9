"""`burnish cluster down` with a running RayJob, against stand-ins for kubectl and Ray's job API."""

import json
import os

from burnish.tools.cluster import rayjobs
from tests.support.servers import EXAMPLES

STATUS = {"jobStatus": "RUNNING", "jobId": "job-1", "dashboardURL": "own-head-svc.ml.svc:8265"}
KUBECTL = """#!/bin/sh
case "$*" in
*api-resources*) echo rayclusters.ray.io rayjobs.ray.io ;;
*"get rayjobs"*) echo '{jobs}' ;;
*port-forward*service/own-head-svc*) echo "Forwarding from 127.0.0.1:1 -> 8265" ;;
*delete*) echo delete >> {log} ;;
esac
"""


def test_a_ray_job_is_deleted_only_after_it_has_stopped(command, tmp_path, monkeypatch):
    log, states = tmp_path / "log", iter(["RUNNING", "STOPPED"])

    def call(api, method, route):
        with log.open("a") as file:
            print(method, route, file=file)
        return method == "GET" and {"status": next(states)}

    unreachable = STATUS | {"jobId": "job-0", "dashboardURL": "lost-head-svc.ml.svc:8265"}
    statuses = (unreachable, STATUS, {"jobStatus": "SUCCEEDED"})
    jobs = json.dumps({"items": [*({"status": x} for x in statuses), {}]})
    (tmp_path / "kubectl").write_text(KUBECTL.format(jobs=jobs, log=log))
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(rayjobs.JobApi, "call", call)
    monkeypatch.setattr(rayjobs, "_POLL_SECONDS", 0)
    status, out, errors = command("cluster", "down", EXAMPLES / "clusters/eks.yaml")
    assert (status, out.strip()) == (0, "job-1  STOPPED")
    assert "The job job-0 ends without saving" in errors
    polls = ["GET /api/jobs/job-1"] * 2
    assert log.read_text().splitlines() == ["POST /api/jobs/job-1/stop", *polls, "delete"]
