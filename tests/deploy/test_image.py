"""The image that buildah makes of the Dockerfile, on a base from Debian's packages."""

import json
import tarfile

import pytest

from tests.deploy import debian
from tests.deploy.image import ENTRYPOINT, RECIPE, Image
from tests.deploy.node import Node
from tests.deploy.shell import output
from tests.deploy.test_pods import assert_helm_test_passes, follow_notes, start_group
from tests.support.service import ROOT


def unpack(archive, root):
    """Lays an OCI archive's layers over each other, and returns its settings."""
    with tarfile.open(archive) as oci:

        def blob(reference):
            return oci.extractfile("blobs/" + reference["digest"].replace(":", "/"))

        (reference,) = json.load(oci.extractfile("index.json"))["manifests"]
        manifest = json.load(blob(reference))
        for layer in manifest["layers"]:
            with tarfile.open(fileobj=blob(layer)) as files:
                assert all(member.mode & 0o004 for member in files if member.name.startswith("opt"))
                files.extractall(root, filter="tar")
        return json.load(blob(manifest["config"]))["config"]


@pytest.mark.full
def test_it_serves_a_request_as_its_own_user_with_the_charts_arguments(cluster, tmp_path):
    built = output(ROOT / "dev", "image", f"--base={debian.bare_root()}", timeout=900)
    settings = unpack(ROOT / built.splitlines()[-1], root := tmp_path / "root")
    assert (settings["User"], settings["Entrypoint"]) == (RECIPE["USER"], ENTRYPOINT)
    assert any(x.startswith("PATH=/opt/ringfold/bin:/") for x in settings["Env"])

    with Node(cluster.namespace(), Image(root / "opt", root), tmp_path) as node:
        (pod,) = start_group(node, {}, "cpu")
        user = pod.template["spec"]["securityContext"]
        assert f"{user['runAsUser']}:{user['runAsGroup']}" == settings["User"]
        assert_helm_test_passes(node)
        call = follow_notes(node, pod)
        assert call.returncode == 0, call.stderr
