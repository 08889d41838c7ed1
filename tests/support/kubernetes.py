"""A real control plane on loopback. It makes pods, but has no node to run them on."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.support.environments import programs
from tests.support.models import ROOT
from tests.support.stack import free_port, wait_until
from tests.support.tls import certificate

CHART = ROOT / "deploy/helm/compaction"
_PACKAGES = ("kubernetes-helm=4.2.0", "kubernetes-server=1.34.3", "etcd=3.4.16")
_GROUPS = {
    "statefulsets": "apis/apps/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "servicemonitors": "apis/monitoring.coreos.com/v1",
}


class Namespace:
    """It admits only pods that meet the "restricted" Pod Security Standard."""

    def __init__(self, api, helm):
        self.api, self.name, self._helm = api, f"test-{secrets.token_hex(4)}", helm
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"name": self.name, "labels": labels}}
        api.post("api/v1/namespaces", json=body).raise_for_status()

    def helm(self, *arguments, values=None, status=0):
        command = [*self._helm, "--namespace", self.name, *arguments]
        command += [] if values is None else ["--values", "-"]
        done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def install(self, release="compaction", status=0, **values):
        return self.helm("upgrade", "--install", release, CHART, values=values, status=status)

    def all(self, kind):
        found = self.api.get(self._path(kind)).raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in found}

    def secret(self, name, **data):
        body = {"metadata": {"name": name}, "stringData": data}
        self.api.post(self._path("secrets"), json=body).raise_for_status()

    def pod(self, name):
        return wait_until(lambda: self.all("pods").get(name))

    def selected(self, labels):
        """The names of the pods that a selector matches."""
        pods = self.all("pods").items()
        return {name for name, pod in pods if labels.items() <= pod["metadata"]["labels"].items()}

    def _path(self, kind):
        return f"{_GROUPS.get(kind, 'api/v1')}/namespaces/{self.name}/{kind}"


@contextmanager
def control_plane(folder):
    """Gives a function that makes a namespace."""
    tools, token = programs("kubernetes", *_PACKAGES), secrets.token_hex(16)
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    url, (public, key) = f"https://127.0.0.1:{port}", certificate(folder)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters")
    (folder / "kubeconfig").write_text(json.dumps(_kubeconfig(url, public, token)))
    kubeconfig = f"--kubeconfig={folder / 'kubeconfig'}"
    with ExitStack() as stack:

        def start(program, *arguments):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            process = subprocess.Popen([tools / program, *arguments], cwd=folder, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        start(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={public}",
            f"--tls-private-key-file={key}",
            "--token-auth-file=tokens",
            f"--service-account-issuer={url}",
            f"--service-account-key-file={public}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
        )
        trusted, headers = (
            ssl.create_default_context(cafile=public),
            {"Authorization": f"Bearer {token}"},
        )
        api = httpx.Client(base_url=url, verify=trusted, headers=headers, timeout=60)
        stack.enter_context(api)
        wait_until(lambda: _ready(api), 120)
        only = ["--controllers=statefulset", "--secure-port=0", "--leader-elect=false"]
        start("kube-controller-manager", kubeconfig, *only, "--flex-volume-plugin-dir=plugins")
        yield lambda: Namespace(api, [tools / "helm", kubeconfig])


def _kubeconfig(url, authority, token):
    cluster = {"server": url, "certificate-authority": str(authority)}
    return {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def _ready(api):
    with suppress(httpx.TransportError):
        return api.get("readyz").is_success
