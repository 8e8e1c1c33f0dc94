"""train.sbatch on two nodes: under real Slurm where it is installed, and everywhere with stand-ins for its commands."""

import os
import shlex
import shutil
import socket
import subprocess

import pytest

from labkit import configs, read_report
from labkit.finetune.training import checkpoints
from tests.support import BIN, ROOT, command
from tests.support.launching import same_curve, train

pytestmark = pytest.mark.slow
NAMESPACES = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
PATH = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
OPTIONS = ["--max-steps", "6", "--save-steps", "2", "--max-examples", "68", "--eval-fraction", "0.25"]


# The second signal is the one that precedes the time limit. Both leave the same checkpoint, so only one run is resumed.
@pytest.mark.parametrize(("stop", "resumes"), [("scancel", False), ("scancel --signal=TERM", True)])
def test_a_job_is_cancelled_saves_and_resumes_on_its_curve(stop, resumes, tmp_path):
    if missing := [
        name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name, path=PATH)
    ]:
        pytest.skip(
            f"real Slurm needs {', '.join(missing)}: install slurmctld, slurmd, slurm-client, munge and iproute2"
        )
    if os.geteuid() != 0 or subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("real Slurm runs only as root, in namespaces of its own")

    configs.write(tmp_path / "configs", processes=2, nodes=2, device="cpu")
    options = shlex.join([*OPTIONS, "--batch", "4", "--output-dir", "my run", "--resume"])
    script = f"""
        set -e
        JOB=$(sbatch --parsable configs/train.sbatch configs/fsdp2.yaml -m terminated_sft {options})
        until [ "$(ls | grep -c ^in-step-3-)" = 2 ]; do [ -n "$(squeue --noheader)" ]; sleep 0.2; done
        scontrol show job $JOB > job.txt
        {stop} $JOB
        while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
        for RANK in in-step-3-*; do grep -s "^State:.[^Z]" /proc/${{RANK#in-step-3-}}/status >> survivors.txt || true; done
    """
    if resumes:
        script += f"""
            sbatch configs/train.sbatch configs/fsdp2.yaml {options}
            while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
        """
    cluster = [*NAMESPACES, "bash", ROOT / "tests/support/slurm_cluster.sh", tmp_path / "cluster"]
    env = {
        "PATH": PATH,
        "PYTHONPATH": str(ROOT / "tests/support"),
        "GLOO_SOCKET_IFNAME": "lo",
        "SIGNAL_TO": "nobody",
        "DAWDLE": "3",
    }
    done = command(*cluster, "timeout", 300, "bash", "-c", script, cwd=tmp_path, env=env, ok=False)
    logs = done.stderr + "".join(path.read_text()[-3000:] for path in sorted(tmp_path.glob("slurm-*.out")))
    assert done.returncode == 0 and (tmp_path / "my run/report.json").is_file() == resumes, logs

    job = (tmp_path / "job.txt").read_text()
    assert "NodeList=node[1-2]" in job and "mem=8000M" in job  # all of it, where the cluster's default is 100M a node
    assert "after step 3 of 6" in logs and (tmp_path / "survivors.txt").read_text() == ""
    assert checkpoints.sealed(tmp_path / "my run/checkpoint-3")
    if resumes:
        report = read_report(tmp_path / "my run")
        assert report["resumed_from"].endswith("checkpoint-3") and report["strategy"] == "fsdp2"
        same_curve(report, train(tmp_path, "single", *OPTIONS))


def test_the_expert_loop_through_the_script(tmp_path):
    """Stand-ins for Slurm's two commands start both launchers here, on loopback."""
    tools = {"scontrol": "echo 127.0.0.1", "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@"; wait $!'}
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    configs.write(tmp_path, processes=2, nodes=2, device="cpu")

    def free(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    job = next(number for number in range(os.getpid() % 9000, 10_000) if free(20_000 + number))
    env = {
        "SLURM_JOB_NODELIST": "x",
        "SLURM_JOB_ID": str(job),
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{tmp_path}:{PATH}",
    }
    options = ["-m", "labkit.expert_sft", "--ep-size", 2, "--batch", 4, *OPTIONS, "--output-dir", "nodes"]
    command("bash", "train.sbatch", "ddp.yaml", *options, cwd=tmp_path, env=env)
    same_curve(read_report(tmp_path / "nodes"), train(tmp_path, "single", *OPTIONS, module="labkit.expert_sft"))
