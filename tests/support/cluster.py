"""The Kubernetes cluster of lab/cluster, controlled from outside its namespaces."""
import json
import time
from contextlib import ExitStack

from .host import Host
from .namespaces import start_test_bed
from .process import ROOT, get_base_environment, wait_until

INTEGRATION = ROOT / "integrations/kubernetes"
MANIFESTS = INTEGRATION / "manifests"
PORTS = {"ib0": {"device": "ibsim0"}, "ib1": {"device": "ibsim1"}}


class Cluster(ExitStack):
    """A context manager that stops the cluster and all its pods on exit."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.host = Host(directory, get_base_environment(), self)

    def start(self):
        """Starts the cluster. Skips the test if this machine cannot run it."""
        self.process, self.node = start_test_bed(ROOT / "lab/cluster/up", self.directory, self,
                                                 HOME=str(self.directory), KUBECONFIG="admin.conf")
        return self

    def run_kubectl(self, *args, check=True):
        return self.node.run("kubectl", *args, check=check)

    def control_kubelet(self, action):
        self.node.run(ROOT / "lab/cluster/kubelet", action)

    def get_objects(self, *args):
        """Returns the object, or its items if it is a list."""
        document = json.loads(self.run_kubectl("get", "--output=json", *args).stdout)
        return document.get("items", document)

    def write_manifest(self, *objects):
        path = self.directory / "objects.json"
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        return path

    def apply(self, *objects):
        self.run_kubectl("apply", "--filename", self.write_manifest(*objects))

    def import_image(self, path):
        self.node.run("ctr", "--namespace=k8s.io", "images", "import", path)

    def wait_for(self, condition, description):
        """Like wait_until, but polls less often, because each kubectl call is expensive."""
        def describe_with_events():
            return f"{description}\n{self.run_kubectl('events', '--all-namespaces').stdout[-6000:]}"
        return wait_until(lambda: condition() or time.sleep(0.4), describe_with_events, timeout=120)

    def wait_until_running(self, *pods):
        """Each of `pods` is a (namespace, name) pair."""
        def get_running_pods():
            return {(pod["metadata"]["namespace"], pod["metadata"]["name"])
                    for pod in self.get_objects("pods", "--all-namespaces")
                    if pod["status"]["phase"] == "Running"}
        self.wait_for(lambda: get_running_pods() >= set(pods), f"pods {pods} to run")

    def run_in_user_namespace(self, vfs, script, hook_names=("createRuntime", "createContainer")):
        """Runs `script` in the tools image with the CDI devices of `vfs`, as with hostUsers: false.

        The kubelet refuses such a pod on containerd 1.7. So this applies the driver's specs as
        containerd 2.0 to 2.3 do, with no ID-mapped mounts, and calls runc itself.
        """
        mappings = [{"containerID": 0, "hostID": 65536, "size": 65536}]
        edits = []
        for vf in vfs:
            spec = json.loads(self.node.run("cat", f"/run/cdi/madtun-{vf}.json").stdout)
            edits += [spec["containerEdits"], spec["devices"][0]["containerEdits"]]

        def merge_edits(key):
            return [item for edit in edits for item in edit.get(key, [])]
        # A user namespace cannot mount a new /proc, since parts of the node's are covered.
        mounts = [{"destination": "/proc", "source": "/proc", "options": ["rbind"]},
                  {"destination": "/dev", "type": "tmpfs"},
                  {"destination": "/sys", "type": "sysfs", "options": ["ro", "nosuid", "nodev"]}]
        mounts += {mount["containerPath"]: {"destination": mount["containerPath"],
                                            "source": mount["hostPath"],
                                            "options": mount["options"]}
                   for mount in merge_edits("mounts")}.values()
        (self.directory / "config.json").write_text(json.dumps({
            "ociVersion": "1.0.2", "root": {"path": "tools"}, "mounts": mounts,
            "process": {"args": ["sh", "-c", script], "cwd": "/",
                        "env": ["PATH=/bin", *merge_edits("env")],
                        "user": {"uid": 1000, "gid": 1000,
                                 "additionalGids": merge_edits("additionalGids")}},
            "hooks": {name: [hook for hook in merge_edits("hooks") if hook["hookName"] == name]
                      for name in hook_names},
            "linux": {"uidMappings": mappings, "gidMappings": mappings, "namespaces": [
                {"type": kind} for kind in ("user", "mount", "network")]}}))
        self.node.run("sh", "-ec", "mkdir -p /run/bundle; cp -a tools config.json /run/bundle; "
                      "chown -hR 65536:65536 /run/bundle")
        return self.node.run("runc", "--rootless=true", "run", "--bundle", "/run/bundle", "userns",
                             check=False)

    def run_shell(self, pod, script):
        namespace, name = pod
        return self.run_kubectl("exec", "--namespace", namespace, name, "--", "sh", "-c",
                                script).stdout
