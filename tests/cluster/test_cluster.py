"""madtun-dra with a real API server, scheduler, kubelet and containerd."""
import copy
import json
import re

import pytest

from support.cluster import MANIFESTS, PORTS
from support.lab import NODES

TENANTS = ("blue", "red", "unlisted")
# The lab's port has 32 GUID slots, including the port GUID.
ALIAS_DEVICE_COUNT, SHARED_DEVICE_COUNT = 31, 32


class Tenants:
    """Creates pods from the shipped example. A pod is identified by (namespace, name)."""

    def __init__(self, cluster, service):
        self.cluster, self.service = cluster, service
        self.template, self.example = json.loads(cluster.run_kubectl(
            "apply", "--dry-run=client", "--output=json",
            "--filename", MANIFESTS / "example-pod.yaml").stdout)["items"]

    def make_objects(self, pod, device_class="madtun", **devices):
        template, example = copy.deepcopy((self.template, self.example))
        template["metadata"] = example["metadata"] = {"namespace": pod[0], "name": pod[1]}
        example["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] = pod[1]
        device_spec = template["spec"]["spec"]["devices"]
        device_spec["requests"][0]["exactly"]["deviceClassName"] = device_class
        device_spec.update(devices)
        return template, example

    def run(self, *pods, **options):
        self.cluster.apply(*(item for pod in pods for item in self.make_objects(pod, **options)))
        self.cluster.wait_until_running(*pods)

    def delete(self, pod, *options):
        self.cluster.run_kubectl("delete", "pod", "--wait=false", "--namespace", *pod, *options)

    def get_claim_uid(self, pod):
        claim, = \
            self.cluster.get_objects("pod", "--namespace", *pod)["status"]["resourceClaimStatuses"]
        return self.cluster.get_objects("resourceclaim", "--namespace", pod[0],
                                        claim["resourceClaimName"])["metadata"]["uid"]

    def get_vfs(self):
        return {vf["name"]: vf for vf in self.service.get_status()["vfs"]}

    def get_fabric_view(self, pod):
        """Returns the pod's port GUID, and the tenant hosts that are visible to it."""
        output = self.cluster.run_shell(pod, "ibstat && saquery -t 20000")
        lids = set(map(int, re.findall(r"^\s*lid\.+(\d+)", output, re.MULTILINE)))
        return (re.search(r"Port GUID: (\w+)", output)[1],
                [name for name in ("blue1", "red1", "outside") if NODES[name].lid in lids])

    def find_leaked_resources(self):
        status = self.service.get_status()
        files = self.cluster.node.run("find", "/run/cdi", "/var/lib/madtun-dra/claims",
                                      "/run/madtun/vf", "-mindepth", "1", check=False).stdout
        return (status["vfs"] or files or status["ports"][0]["guid_slots_used"] > 1
                or self.cluster.get_objects("resourceclaims", "--all-namespaces"))


@pytest.fixture
def tenants(cluster, service):
    """On teardown, deletes the pods and checks that no VF, alias, claim or file is leaked."""
    tenants = Tenants(cluster, service)
    yield tenants
    cluster.run_kubectl("delete", "pods,resourceclaimtemplates,resourceclaims", "--all-namespaces",
                        "--field-selector=metadata.namespace!=madtun", "--wait=false")
    cluster.wait_for(lambda: not tenants.find_leaked_resources(), "all resources to be released")


@pytest.fixture
def two_ports(cluster, service):
    """List it before `tenants`, so that the second port outlasts its VFs."""
    service.reload({}, PORTS)
    wait_for_devices(cluster, 2 * ALIAS_DEVICE_COUNT, 2 * SHARED_DEVICE_COUNT)
    yield
    service.reload({}, {"ib0": PORTS["ib0"]})
    wait_for_devices(cluster)


def derive_guid(uid, index=0):
    return f"{2 + 4 * index:#04x}" + uid.replace("-", "")[-14:]


def wait_for_devices(cluster, aliases=ALIAS_DEVICE_COUNT, shared=SHARED_DEVICE_COUNT):
    def count_published_devices():
        specs = [item["spec"] for item in cluster.get_objects("resourceslices")]
        is_complete = all(spec["pool"] == {**specs[0]["pool"], "resourceSliceCount": len(specs)}
                          for spec in specs)
        types = [device["attributes"]["type"]["string"]
                 for spec in specs for device in spec["devices"]]
        return is_complete and (types.count("alias"), types.count("shared"))
    cluster.wait_for(lambda: count_published_devices() == (aliases, shared),
                     f"{aliases} alias and {shared} shared devices")


def make_config(**parameters):
    return [{"opaque": {"driver": "madtun", "parameters": parameters}}]


def make_class(cluster, name, **parameters):
    selectors = cluster.get_objects("deviceclass", "madtun")["spec"]["selectors"]
    return {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name},
            "spec": {"selectors": selectors, "config": make_config(**parameters)}}


def make_config_map(name, **namespaces):
    return {"apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"namespace": "madtun", "name": name},
            "data": {namespace: json.dumps(keys) for namespace, keys in namespaces.items()}}


def wait_for_event(cluster, pod_name, text):
    cluster.wait_for(lambda: any(text in event["message"] for event in cluster.get_objects(
        "events", "--all-namespaces", f"--field-selector=involvedObject.name={pod_name}")), text)


def get_driver_pods(cluster):
    return cluster.get_objects("pods", "--namespace=madtun")


def get_driver_log(cluster):
    return cluster.run_kubectl("logs", "--namespace=madtun", "daemonset/madtun-dra",
                               check=False).stdout


def stop_driver(cluster):
    cluster.run_kubectl("label", "node", "node1", "madtun-")
    cluster.wait_for(lambda: not get_driver_pods(cluster), "the driver pod to be deleted")


def start_driver(cluster, *options):
    patch = [{"op": "replace", "path": "/spec/template/spec/containers/0/args",
              "value": ["--node=$(NODE)", "--copy-library-to=/node", *options]}]
    cluster.run_kubectl("patch", "--namespace=madtun", "daemonset/madtun-dra", "--type=json",
                        "--patch", json.dumps(patch))
    cluster.run_kubectl("label", "node", "node1", "madtun=true")
    cluster.wait_for(lambda: "registered with the kubelet" in get_driver_log(cluster),
                     "the driver to register")


def test_pods_in_two_namespaces_see_only_their_partitions(cluster, tenants):
    for namespace in ("blue", "red"):
        cluster.run_kubectl("apply", "--namespace", namespace, "-f", MANIFESTS / "example-pod.yaml")
    cluster.wait_until_running(("blue", "example"), ("red", "example"))
    for namespace in ("blue", "red"):
        pod = (namespace, "example")
        uid = tenants.get_claim_uid(pod)
        assert tenants.get_fabric_view(pod) == (derive_guid(uid), [namespace + "1"])
        output = cluster.run_shell(pod, "id -u; find /run /dev -type s -o -name 'umad*'")
        user, *sockets = output.split()
        assert (user, sockets) == ("1000", [f"/run/madtun/vf/k8s-{uid}/madtun.sock"])
        vf_status = json.loads(tenants.service.run_cli("vf", "show", f"k8s-{uid}", "--json").stdout)
        assert vf_status["asked"]["rate"] == 1000
        assert vf_status["managed_by"].startswith(f"kubernetes:{namespace}/example-vf-")
        claim, = cluster.get_objects("resourceclaims", "--namespace", namespace)
        config, = claim["status"]["allocation"]["devices"]["config"]
        assert config["opaque"]["parameters"] == {"configMap": "madtun", "defaults": {"rate": 1000}}
        gid = cluster.run_shell(pod, "busybox cat /sys/class/infiniband/madtun0/ports/1/gids/0")
        assert gid.strip().replace(":", "").endswith(derive_guid(uid)[2:])


def parse_ibstat(output):
    """Returns the port GUID and the LID of each device, by name."""
    pattern = r"CA '(\w+)'.*?Base lid: (\d+).*?Port GUID: (\w+)"
    return {name: (guid, int(lid)) for name, lid, guid in re.findall(pattern, output, re.DOTALL)}


def test_pod_has_one_device_for_each_vf_of_its_claims(cluster, two_ports, tenants):
    pcie_root = "resource.kubernetes.io/pcieRoot"
    assert {device["attributes"][pcie_root]["string"]
            for item in cluster.get_objects("resourceslices")
            for device in item["spec"]["devices"]} == {"pci0000:00"}
    pod = ("blue", "rails")
    template, example = tenants.make_objects(pod, constraints=[{"matchAttribute": pcie_root}])
    template["spec"]["spec"]["devices"]["requests"] = [
        {"name": "rails", "exactly": {"deviceClassName": "madtun", "count": 2}},
        {"name": "queries", "exactly": {"deviceClassName": "madtun-shared"}}]
    second_template, _ = tenants.make_objects(("blue", "extra"))
    example["spec"]["resourceClaims"].append({"name": "extra",
                                              "resourceClaimTemplateName": "extra"})
    example["spec"]["containers"][0]["resources"]["claims"].append({"name": "extra"})
    example["spec"]["containers"].append({
        **example["spec"]["containers"][0], "name": "rails",
        "command": ["sh", "-c", "ibstat; echo end; exec sleep 86400"],
        "resources": {"claims": [{"name": "vf", "request": "rails"}]}})
    cluster.apply(template, second_template, example)
    cluster.wait_until_running(pod)

    extra_uid, uid = (claim["metadata"]["uid"]
                      for claim in cluster.get_objects("resourceclaims", "--namespace=blue"))
    hyp1, hyp2 = NODES["hyp1"], NODES["hyp2"]
    rails = {"madtun0": (derive_guid(uid), hyp1.lid), "madtun1": (derive_guid(uid, 1), hyp2.lid)}
    all_devices = rails | {"madtun2": (f"{hyp1.guid:#018x}", hyp1.lid),
                           "madtun3": (derive_guid(extra_uid), hyp1.lid)}

    def read_log():
        return cluster.run_kubectl("logs", "--namespace", *pod, "--container=rails").stdout
    cluster.wait_for(lambda: read_log().endswith("end\n"), "the output of ibstat")
    assert parse_ibstat(read_log()) == rails
    assert parse_ibstat(cluster.run_shell(pod, "busybox env -i /bin/ibstat")) == all_devices
    script = ("for name in $(busybox ls /sys/class/infiniband); do saquery -C $name; done | "
              "busybox grep -c blue1")
    assert cluster.run_shell(pod, script) == "4\n"

    vfs = f"k8s-{uid}", f"k8s-{uid}-1"
    result = cluster.run_in_user_namespace(vfs, "MADTUN_DEBUG=1 ibstat", hook_names=())
    assert "madtun.sock: Permission denied" in result.stderr
    result = cluster.run_in_user_namespace(vfs, f"ibstat; {script}")
    assert (parse_ibstat(result.stdout), result.stdout.split()[-1:]) == (rails, ["2"]), result


def test_shared_claim_keeps_vf_until_last_pod_is_deleted(cluster, tenants):
    pods = ("blue", "first"), ("blue", "second")
    objects = []
    for pod in pods:
        template, example = tenants.make_objects(pod, "madtun-shared")
        example["spec"]["resourceClaims"] = [{"name": "vf", "resourceClaimName": "common"}]
        objects.append(example)
    cluster.apply({**template, "kind": "ResourceClaim", "spec": template["spec"]["spec"],
                   "metadata": {"namespace": "blue", "name": "common"}}, *objects)
    cluster.wait_until_running(*pods)
    assert len(tenants.get_vfs()) == 1

    tenants.delete(pods[0])
    cluster.wait_for(lambda: len(cluster.get_objects("pods", "--namespace=blue")) == 1,
                     "deletion of the first pod")
    assert tenants.get_fabric_view(pods[1]) == (f"{NODES['hyp1'].guid:#018x}", ["blue1"])
    tenants.delete(pods[1])
    cluster.wait_for(lambda: not tenants.get_vfs(), "deletion of the VF")


def test_pod_without_active_vf_stays_pending_with_error_event(cluster, tenants):
    cluster.apply(make_config_map("faulty", blue={"pkeys": [0x8030]}, red={"pkey": 0x8020}),
                  make_class(cluster, "faulty", configMap="faulty"),
                  make_class(cluster, "inline", namespaces={"blue": {"pkeys": [0x8010]}}))
    cluster.apply(*tenants.make_objects(("unlisted", "unlisted")),
                  *tenants.make_objects(("red", "greedy"), config=make_config(configMap="faulty")),
                  *tenants.make_objects(("red", "misspelt"), "faulty"),
                  *tenants.make_objects(("blue", "unreachable"), "faulty"),
                  *tenants.make_objects(("blue", "inline"), "inline"))
    for pod, cause in {"unlisted": "the DeviceClass does not allow namespace unlisted",
                       "inline": "must not set namespaces",
                       "greedy": "a claim may not configure its VF",
                       "misspelt": 'unknown key "pkey"',
                       "unreachable": "is still pending: P_Key 0x8030 is missing"}.items():
        wait_for_event(cluster, pod, cause)
    assert [pod["status"]["phase"] for pod in cluster.get_objects("pods", "--all-namespaces")
            if pod["metadata"]["namespace"] in TENANTS] == ["Pending"] * 5
    assert [vf["reason"] for vf in tenants.get_vfs().values()] == ["pkey_missing"]
    assert cluster.get_objects("resourceclaims", "--namespace=unlisted") == [], \
        "a claim would keep a device allocated"


def test_suspension_survives_pod_replacement_on_any_node(cluster, service, tenants):
    def get_lease_names():
        return [lease["metadata"]["name"]
                for lease in cluster.get_objects("leases", "--namespace=madtun")]
    tenants.run(("blue", "suspended"))
    vf, = tenants.get_vfs()
    service.run_cli("vf", "suspend", vf)
    cluster.wait_for(lambda: get_lease_names() == [vf], "the VF's Lease")
    tenants.delete(("blue", "suspended"))
    cluster.wait_for(lambda: not cluster.get_objects("pods", "--namespace=blue"), "its deletion")

    lease, = cluster.get_objects("leases", "--namespace=madtun")
    label, = lease["metadata"]["labels"]
    cluster.apply({**lease, "spec": {"holderIdentity": "node2"},
                   "metadata": {"namespace": "madtun", "name": "remote", "labels": {label: "red"}}},
                  *tenants.make_objects(("blue", "replacement")),
                  *tenants.make_objects(("red", "moved")))
    wait_for_event(cluster, "replacement", f"its vf {vf} on node node1 is suspended")
    wait_for_event(cluster, "moved", "its vf remote on node node2 is suspended")
    assert {name: vf["reason"] for name, vf in tenants.get_vfs().items()} == {vf: "suspended"}

    service.run_cli("vf", "resume", vf)
    cluster.wait_for(lambda: vf not in tenants.get_vfs() and get_lease_names() == ["remote"],
                     "deletion of the VF and its Lease")
    cluster.run_kubectl("delete", "lease", "--namespace=madtun", "remote")
    tenants.run(("blue", "resumed"))


def test_new_pod_of_prepared_claim_applies_changed_keys_in_place(cluster, service, tenants):
    def get_keys():
        return json.loads(service.run_cli("vf", "show", vf, "--json").stdout)["asked"]
    pod = ("blue", "changed")
    cluster.apply(make_config_map("changing", blue={"pkeys": [0x8010], "window": 7}),
                  make_class(cluster, "changing", configMap="changing"))
    tenants.run(pod, device_class="changing")
    vf, = tenants.get_vfs()
    assert get_keys()["window"] == 7
    cluster.apply(make_config_map("changing", blue={"pkeys": [0x8010], "rate": 9000}))
    cluster.control_kubelet("stop")
    cluster.control_kubelet("start")  # The kubelet prepares its claims again after a restart.
    claim, = cluster.get_objects("resourceclaims", "--namespace=blue")
    _, second_pod = tenants.make_objects(("blue", "second"))
    second_pod["spec"]["resourceClaims"] = [{"name": "vf",
                                             "resourceClaimName": claim["metadata"]["name"]}]
    cluster.apply(second_pod)
    cluster.wait_until_running(("blue", "second"))
    assert get_keys()["rate"] == 9000 and get_keys()["window"] != 7
    assert f"vf {vf}: removed" not in service.log
    assert tenants.get_fabric_view(pod)[1] == ["blue1"]


def test_published_devices_track_port_state(cluster, service, module_lab):
    wait_for_devices(cluster)
    service.run_cli("vf", "add", "vm")
    wait_for_devices(cluster, ALIAS_DEVICE_COUNT - 1)
    service.run_cli("vf", "del", "vm")
    module_lab.run_console_command('Unlink "hyp1"')
    wait_for_devices(cluster, 0, 0)
    module_lab.run_console_command('ReLink "hyp1"')
    wait_for_devices(cluster)

    cluster.run_kubectl("delete", "resourceslices", "--all")
    wait_for_devices(cluster)
    owner, = cluster.get_objects("resourceslices")[0]["metadata"]["ownerReferences"]
    assert owner["uid"] == cluster.get_objects("node", "node1")["metadata"]["uid"]


def test_pod_keeps_vf_across_service_driver_and_kubelet_restarts(cluster, service, tenants):
    pod = ("blue", "lasting")
    tenants.run(pod)
    view = tenants.get_fabric_view(pod)
    vf, = tenants.get_vfs()

    service.kill()
    wait_for_devices(cluster, 0, 0)
    service.start().wait_for(vf, state="active")
    assert tenants.get_fabric_view(pod) == view

    stop_driver(cluster)
    assert tenants.get_fabric_view(pod) == view
    start_driver(cluster, "--shared=320")  # 320 devices need three slices.
    wait_for_devices(cluster, shared=320)

    cluster.control_kubelet("stop")
    cluster.control_kubelet("start")
    cluster.wait_for(lambda: get_driver_log(cluster).count("registered with") == 2,
                     "the driver to register")
    tenants.run(("red", "later"))
    assert tenants.get_fabric_view(pod) == view
    assert f"deleted vf {vf}" not in get_driver_log(cluster)
    status, = cluster.get_objects("pod", "--namespace", *pod)["status"]["containerStatuses"]
    assert status["restartCount"] == 0

    stop_driver(cluster)
    start_driver(cluster)
    wait_for_devices(cluster)


def test_vf_of_pod_deleted_during_driver_downtime_is_removed(cluster, service, tenants):
    orphaned_pod, deleted_pod = ("blue", "forgotten"), ("red", "deleted")
    tenants.run(orphaned_pod)
    operator_vf = "k8s-00000000-0000-0000-0000-000000000000"
    service.run_cli("vf", "add", operator_vf)

    # Delete the kubelet's record of the first claim, so that it never unprepares the claim.
    cluster.control_kubelet("stop")
    cluster.node.run("rm", "/var/lib/kubelet/dra_manager_state")
    tenants.delete(orphaned_pod, "--force")
    cluster.control_kubelet("start")
    tenants.run(deleted_pod)
    stop_driver(cluster)
    tenants.delete(deleted_pod)
    cluster.wait_for(lambda: len(cluster.get_objects("resourceclaims", "--all-namespaces")) <= 1,
                     "deletion of the orphaned claim")
    assert len(tenants.get_vfs()) == 3

    start_driver(cluster)
    cluster.wait_for(lambda: list(tenants.get_vfs()) == [operator_vf],
                     "deletion of all VFs except the operator's")
    service.run_cli("vf", "del", operator_vf)


def test_ten_pods_get_vfs_and_leak_no_resources(cluster, tenants):
    pods = [(namespace, f"pod{n}") for n in range(5) for namespace in ("blue", "red")]
    tenants.run(*pods)
    claims = [claim["metadata"]
              for claim in cluster.get_objects("resourceclaims", "--all-namespaces")]
    assert len(claims) == 10
    first_key = {"blue": "0x8010", "red": "0x8020"}
    assert {name: (vf["state"], vf["guid"], vf["pkeys"][0])
            for name, vf in tenants.get_vfs().items()} == {
        "k8s-" + claim["uid"]: ("active", derive_guid(claim["uid"]), first_key[claim["namespace"]])
        for claim in claims}
    wait_for_devices(cluster)


def test_driver_cannot_write_slices_of_other_nodes_or_drivers(cluster):
    pod, = get_driver_pods(cluster)
    token = cluster.run_kubectl("create", "token", "--namespace=madtun", "madtun-dra",
                                "--bound-object-kind=Pod", "--bound-object-name",
                                pod["metadata"]["name"]).stdout.strip()

    def create_slice(node, driver, pool):
        spec = {"driver": driver, "nodeName": node,
                "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1}}
        return cluster.run_kubectl(
            "create", "--dry-run=server", "--token", token, "--filename",
            cluster.write_manifest({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
                                    "metadata": {"name": "trial"}, "spec": spec}), check=False)
    assert create_slice("node1", "madtun", "node1").returncode == 0
    for foreign_slice in ("node2 madtun node2", "node1 madtun node2", "node1 gpu node1"):
        assert "only its own node's slices" in create_slice(*foreign_slice.split()).stderr
