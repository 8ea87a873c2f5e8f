import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import fapr_fast as fapr


def test_two_processes_agree_when_only_one_routes_to_the_miss_stage(toy, table, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    script = [Path(__file__).with_name("two_ranks.py"), table, tmp_path]
    done = subprocess.run([*torchrun, *loopback, *script], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Verdict") == 1

    saved = fapr.load(tmp_path / "run", toy.base()).state_dict()
    for rank in (0, 1):
        torch.testing.assert_close(load_file(tmp_path / f"rank{rank}.safetensors"), dict(saved), atol=0, rtol=0)
    miss_stage = "repair.recover.decoder.logit.weight"
    assert not torch.equal(saved[miss_stage], toy.model().state_dict()[miss_stage])

    first, second = (load_file(tmp_path / f"reader{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not torch.equal(first[name := "consensus.reader.logit.weight"], toy.reader_model().state_dict()[name])
