"""A real Kubernetes API server on loopback. It has no controllers and no nodes."""

import base64
import contextlib
import itertools
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.chart import CHART, example, parse
from tests.deploy.shell import DIRECT, attempt, background, output
from tests.support.service import free_ports, wait_for

NUMBERS = itertools.count()


@dataclass
class Namespace:
    name: str
    environment: dict[str, str]

    def kubectl(self, *arguments, run=output, **options):
        return run("kubectl", "-n", self.name, *arguments, env=self.environment, **options)

    def helm(self, *arguments, **options) -> str:
        return output("helm", "-n", self.name, *arguments, env=self.environment, **options)

    def deploy(self, verb: str, values: dict, name: str | None = None) -> None:
        """Installs or upgrades the release, from the example `name` and then `values`."""
        self.helm(verb, "ringfold", CHART, *example(name), "-f", "-", input=json.dumps(values))

    def get(self, *what: str) -> dict:
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def objects(self) -> list[dict]:
        """The release's objects as the server holds them, and its test's pod."""
        manifest = self.helm("get", "manifest", "ringfold")
        stored = json.loads(self.kubectl("get", "-f", "-", "--output=json", input=manifest))
        return stored["items"] + parse(self.helm("get", "hooks", "ringfold"))

    def secrets(self) -> dict[str, dict[str, bytes]]:
        return {
            each["metadata"]["name"]: {k: base64.b64decode(v) for k, v in each["data"].items()}
            for each in self.get("secrets", "--selector=owner!=helm")["items"]
        }

    def put_secret(self, name: str, data: dict[str, bytes]) -> None:
        encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": encoded}
        self.kubectl("apply", "-f", "-", input=json.dumps(secret))

    def admit(self, template: dict):
        """Asks the server whether it would take a pod of this template."""
        metadata = {**template["metadata"], "name": "trial", "namespace": self.name}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("create", *flags, "-f", "-", input=json.dumps(pod), run=attempt)


@dataclass
class Cluster:
    environment: dict[str, str]

    def namespace(self, level: str = "restricted") -> Namespace:
        """A new one, which enforces a Pod Security level."""
        namespace = Namespace(f"test-{next(NUMBERS)}", self.environment)
        labels = {"pod-security.kubernetes.io/enforce": level}
        items = [
            {"kind": "Namespace", "metadata": {"name": namespace.name, "labels": labels}},
            {"kind": "ServiceAccount", "metadata": {"name": "default"}},
        ]
        text = "\n".join(json.dumps({"apiVersion": "v1", **item}) for item in items)
        namespace.kubectl("create", "--validate=false", "-f", "-", input=text)
        return namespace


@contextlib.contextmanager
def start(folder: Path):
    api, store, peer = free_ports(3)
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    key = folder / "accounts.key"
    output("openssl", "genrsa", "-out", key, "2048")
    server = {
        "server": f"https://127.0.0.1:{api}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    # Nothing in the caller's environment may point the tools at another cluster.
    environment = {
        "PATH": DIRECT["PATH"],
        "HOME": str(folder),
        "KUBECONFIG": str(folder / "config"),
    }

    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={api}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    with background(folder / "etcd.log", *etcd), background(folder / "api.log", *apiserver):
        default = Namespace("default", environment)
        wait_for(lambda: default.kubectl("get", "--raw=/readyz", run=attempt).returncode == 0, 120)
        definitions = Path(__file__).with_name("custom_resources.yaml")
        default.kubectl("create", "-f", definitions)
        default.kubectl("wait", "--for=condition=Established", "-f", definitions)
        yield Cluster(environment)
