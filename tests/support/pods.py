"""Does a kubelet's part without containers: runs a pod's command as a process.

Only three things differ from the pod's spec. Mounts become folders, and cluster DNS names and
the listening address 0.0.0.0 become the pod's own loopback address.
"""

import base64
import os
import re
import socket
import subprocess
from contextlib import suppress

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.stack import wait_until


class Node:
    """`folder` holds the volumes. A claim's folder outlives the pods that use it."""

    def __init__(self, namespace, folder, stack):
        self.namespace, self.folder, self.stack = namespace, folder, stack

    def run(self, name, programs, **environment):
        return Pod(self, self.namespace.pod(name), programs, environment)

    def secret(self, name):
        data = self.namespace.all("secrets")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def ip(self, name):
        stem, _, ordinal = name.rpartition("-")
        return f"127.0.{8 if stem.endswith('vllm') else 7}.{int(ordinal) + 1}"

    def resolve(self, text):
        """A name resolves only if a Service selects the pod that it leads to."""

        def address(found):
            host, name = found.groups()
            service = self.namespace.all("services")[name]["spec"]
            pods = self.namespace.selected(service["selector"])
            if host:
                assert service["clusterIP"] == "None"
                assert self.namespace.pod(host)["spec"]["subdomain"] == name
                pods &= {host}
            return self.ip(min(pods))

        return re.sub(rf"(?:([-\w]+)\.)?([-\w]+)\.{self.namespace.name}\.svc", address, text)


class Pod:
    def __init__(self, node, pod, programs, environment):
        name = pod["metadata"]["name"]
        self._node, self.ip, self.spec = node, node.ip(name), pod["spec"]
        (self.container,) = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self._mount(node.folder / name)
        words = [*self.container["command"], *self.container.get("args", ())]
        variables = {one["name"]: self._value(one) for one in self.container["env"]}
        hub = {key: value for key, value in os.environ.items() if re.match("HF_|SSL_", key)}
        self.process = subprocess.Popen(
            list(map(self._local, words)),
            cwd=self._local(self.container["workingDir"]),
            env=hub | environment | {"PATH": f"{programs}{os.pathsep}{os.defpath}"} | variables,
        )
        node.stack.enter_context(self.process)
        node.stack.callback(self.process.terminate)

    def started(self, seconds=120):
        wait_until(lambda: self.process.poll() is not None or self.passes("startup"), seconds)
        assert self.process.poll() is None, "the container exited"
        return self

    def passes(self, kind):
        probe = self.container[f"{kind}Probe"]
        (how,) = probe.keys() & {"grpc", "httpGet", "tcpSocket"}
        port, seconds = probe[how]["port"], probe["timeoutSeconds"]
        port = self.ports.get(port, port)
        with suppress(OSError, grpc.RpcError, httpx.TransportError):
            if how == "httpGet":
                url = f"http://{self.ip}:{port}{probe[how]['path']}"
                return httpx.get(url, timeout=seconds, verify=False).is_success
            if how == "tcpSocket":
                socket.create_connection((self.ip, port), seconds).close()
                return True
            fresh = [("grpc.use_local_subchannel_pool", 1)]
            with grpc.insecure_channel(f"{self.ip}:{port}", fresh) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check
                answer = check(health_pb2.HealthCheckRequest(), timeout=seconds)
                return answer.status == answer.SERVING
        return False

    def _mount(self, root):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        self._folders, files = {}, {}
        for mount in self.container["volumeMounts"]:
            volume = volumes[mount["name"]]
            folder, contents = root / volume["name"], {}
            if claim := volume.get("persistentVolumeClaim"):
                folder = self._node.folder / "claims" / claim["claimName"]
            elif source := volume.get("configMap"):
                contents = self._node.namespace.all("configmaps")[source["name"]]["data"]
            elif source := volume.get("secret"):
                contents = self._node.secret(source["secretName"])
            folder.mkdir(parents=True, exist_ok=True)
            self._folders[mount["mountPath"]] = str(folder)
            files |= {folder / key: text for key, text in contents.items()}
        for path, text in files.items():
            path.write_text(self._local(text) if path.name == "config.yaml" else text)

    def _value(self, variable):
        if "value" in variable:
            return self._local(variable["value"])
        if source := variable["valueFrom"].get("secretKeyRef"):
            return self._node.secret(source["name"])[source["key"]]
        assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
        return self.ip

    def _local(self, text):
        mounts = rf"(?<![\w/])({'|'.join(self._folders)})(?![-\w])"
        text = re.sub(mounts, lambda found: self._folders[found[0]], text)
        return self._node.resolve(text).replace("0.0.0.0", self.ip)
