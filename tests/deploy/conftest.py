import os
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from tests.processes import eventually, free_port, running
from tests.requirements import program


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a kube-apiserver of its own, with no nodes or controllers, and never against yours."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    key = [program("openssl"), "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", folder / "accounts.key"]
    subprocess.run(key, check=True)
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = [
        program("etcd"),
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",
    ]
    apiserver = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--authorization-mode=AlwaysAllow",  # The token is the only way in, so no roles have to be made.
        "--anonymous-auth=false",
        "--enable-priority-and-fairness=false",
        "--watch-cache=false",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=192.0.2.0/24",
    ]
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    client.append(f"--certificate-authority={folder / 'apiserver.crt'}")
    environment = {"HOME": str(folder), "KUBECONFIG": os.devnull}

    def run(*arguments, input="", check=True):
        result = subprocess.run([*client, *arguments], input=input, env=environment, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result

    def trust():
        return ssl.create_default_context(cafile=folder / "apiserver.crt")

    with ExitStack() as parts:
        log = parts.enter_context((folder / "log").open("w"))
        processes = [parts.enter_context(running(each, cwd=folder, stderr=log)) for each in (etcd, apiserver)]

        def is_ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-2000:]
            with suppress(OSError), closing(HTTPSConnection("127.0.0.1", port, timeout=5, context=trust())) as server:
                server.request("GET", "/readyz", headers={"Authorization": f"Bearer {token}"})
                if server.getresponse().status == 200:
                    return True
            time.sleep(0.1)
            return False

        eventually(is_ready, 120)
        run("create", "-f", Path(__file__).with_name("operator_kinds.yaml"))
        run("create", "namespace", "feedline")
        run("label", "namespace", "feedline", "pod-security.kubernetes.io/warn=restricted")
        listing, kinds = "--raw=/apis/monitoring.coreos.com/v1", ("PodMonitor", "PrometheusRule")
        eventually(lambda: all(kind in run("get", listing, check=False).stdout for kind in kinds))
        yield run
