// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * An SR-IOV adapter for tests, which carries no traffic.
 *
 * It drives QEMU's NVMe controller, only as a source of real PCI functions. So sysfs, rtnetlink,
 * binding and VFIO are the kernel's own, and the driver just keeps each function's settings. As with
 * mlx5, a function's link is disabled at first, its driver reads its GUID and MAC address once, when
 * it is bound, and its settings outlive it. The adapter on bus 1 is InfiniBand, and any other is
 * Ethernet.
 */
#include <linux/etherdevice.h>
#include <linux/if_arp.h>
#include <linux/if_infiniband.h>
#include <linux/module.h>
#include <linux/pci.h>

#define MAX_FUNCTIONS 127

static bool refuses_guids;
module_param(refuses_guids, bool, 0644);
MODULE_PARM_DESC(refuses_guids, "Setting a GUID fails");

static bool ignores_guids;
module_param(ignores_guids, bool, 0644);
MODULE_PARM_DESC(ignores_guids, "Setting a GUID succeeds, and changes nothing");

static bool hides_guids;
module_param(hides_guids, bool, 0644);
MODULE_PARM_DESC(hides_guids, "GUIDs cannot be read back, as with an old kernel");

static bool switchdev;
module_param(switchdev, bool, 0644);
MODULE_PARM_DESC(switchdev, "New functions have a representor, and refuse all settings but the MAC");

struct settings {
	u64 node_guid, port_guid;
	u32 link_state;
	u8 mac[ETH_ALEN];
	u16 vlan;
	bool spoofchk;
};

/* The private data of each function's interface. */
struct function {
	/* Of a physical function. */
	struct settings vf[MAX_FUNCTIONS];
	struct net_device *representor;
	/* Of a virtual one: infiniband/fake/node_guid in sysfs, where an RDMA device has its own. */
	struct kobject *class, *device;
	struct kobj_attribute attribute;
	u64 node_guid;
};

static struct settings *get_settings(struct net_device *dev, int vf)
{
	struct function *physical = netdev_priv(dev);

	return vf >= 0 && vf < dev_num_vf(dev->dev.parent) ? &physical->vf[vf] : NULL;
}

static int get_vf_config(struct net_device *dev, int vf, struct ifla_vf_info *info)
{
	const struct settings *settings = get_settings(dev, vf);

	if (!settings)
		return -EINVAL;
	info->vf = vf;
	info->linkstate = settings->link_state;
	ether_addr_copy(info->mac, settings->mac);
	info->vlan = settings->vlan;
	info->spoofchk = settings->spoofchk;
	return 0;
}

static int set_vf_link_state(struct net_device *dev, int vf, int state)
{
	struct settings *settings = get_settings(dev, vf);

	if (!settings || state < 0 || state >= __IFLA_VF_LINK_STATE_MAX)
		return -EINVAL;
	if (switchdev)
		return -EOPNOTSUPP;
	settings->link_state = state;
	return 0;
}

static int set_vf_guid(struct net_device *dev, int vf, u64 guid, int type)
{
	struct settings *settings = get_settings(dev, vf);

	if (!settings)
		return -EINVAL;
	if (refuses_guids)
		return -EIO;
	if (ignores_guids)
		return 0;
	if (type == IFLA_VF_IB_NODE_GUID)
		settings->node_guid = guid;
	else
		settings->port_guid = guid;
	return 0;
}

static int get_vf_guid(struct net_device *dev, int vf, struct ifla_vf_guid *node,
		       struct ifla_vf_guid *port)
{
	const struct settings *settings = get_settings(dev, vf);

	if (!settings || hides_guids)
		return -EOPNOTSUPP;
	node->guid = settings->node_guid;
	port->guid = settings->port_guid;
	return 0;
}

static int set_vf_mac(struct net_device *dev, int vf, u8 *mac)
{
	struct settings *settings = get_settings(dev, vf);

	if (!settings || is_multicast_ether_addr(mac))
		return -EINVAL;
	ether_addr_copy(settings->mac, mac);
	return 0;
}

static int set_vf_vlan(struct net_device *dev, int vf, u16 vlan, u8 qos, __be16 protocol)
{
	struct settings *settings = get_settings(dev, vf);

	if (!settings)
		return -EINVAL;
	if (switchdev && vlan)
		return -EOPNOTSUPP;
	settings->vlan = vlan;
	return 0;
}

static int set_vf_spoofchk(struct net_device *dev, int vf, bool is_on)
{
	struct settings *settings = get_settings(dev, vf);

	if (!settings)
		return -EINVAL;
	if (switchdev)
		return -EOPNOTSUPP;
	settings->spoofchk = is_on;
	return 0;
}

static netdev_tx_t drop_packet(struct sk_buff *skb, struct net_device *dev)
{
	kfree_skb(skb);
	return NETDEV_TX_OK;
}

static const struct net_device_ops virtual_ops = { .ndo_start_xmit = drop_packet };

static int get_representor_name(struct net_device *dev, char *name, size_t size)
{
	return strscpy(name, "pf0vf0", size) < 0 ? -EINVAL : 0;
}

static const struct net_device_ops representor_ops = {
	.ndo_start_xmit = drop_packet,
	.ndo_get_phys_port_name = get_representor_name,
};

static const struct net_device_ops infiniband_ops = {
	.ndo_start_xmit = drop_packet,
	.ndo_get_vf_config = get_vf_config,
	.ndo_set_vf_link_state = set_vf_link_state,
	.ndo_set_vf_guid = set_vf_guid,
	.ndo_get_vf_guid = get_vf_guid,
};

static const struct net_device_ops ethernet_ops = {
	.ndo_start_xmit = drop_packet,
	.ndo_get_vf_config = get_vf_config,
	.ndo_set_vf_link_state = set_vf_link_state,
	.ndo_set_vf_mac = set_vf_mac,
	.ndo_set_vf_vlan = set_vf_vlan,
	.ndo_set_vf_spoofchk = set_vf_spoofchk,
};

static void infiniband_setup(struct net_device *dev)
{
	dev->type = ARPHRD_INFINIBAND;
	dev->addr_len = INFINIBAND_ALEN;
	dev->mtu = 2044;
}

static ssize_t show_node_guid(struct kobject *device, struct kobj_attribute *attribute, char *text)
{
	const u64 guid = container_of(attribute, struct function, attribute)->node_guid;

	return sysfs_emit(text, "%04x:%04x:%04x:%04x\n", (u16)(guid >> 48), (u16)(guid >> 32),
			  (u16)(guid >> 16), (u16)guid);
}

static int read_node_guid(struct pci_dev *pci, struct function *function)
{
	const struct function *physical = netdev_priv(pci_get_drvdata(pci->physfn));

	function->node_guid = physical->vf[pci_iov_vf_id(pci)].node_guid;
	function->attribute = (struct kobj_attribute)__ATTR(node_guid, 0444, show_node_guid, NULL);
	function->class = kobject_create_and_add("infiniband", &pci->dev.kobj);
	if (function->class)
		function->device = kobject_create_and_add("fake", function->class);
	if (!function->device)
		return -ENOMEM;
	return sysfs_create_file(function->device, &function->attribute.attr);
}

static void read_mac(struct pci_dev *pci, struct net_device *dev)
{
	const struct function *physical = netdev_priv(pci_get_drvdata(pci->physfn));
	const u8 *mac = physical->vf[pci_iov_vf_id(pci)].mac;

	if (!is_zero_ether_addr(mac))
		eth_hw_addr_set(dev, mac);
}

static void remove_representor(struct function *physical)
{
	if (!physical->representor)
		return;
	unregister_netdev(physical->representor);
	free_netdev(physical->representor);
	physical->representor = NULL;
}

static int configure_functions(struct pci_dev *pci, int count)
{
	struct function *physical = netdev_priv(pci_get_drvdata(pci));

	remove_representor(physical);
	if (switchdev && count) {
		struct net_device *dev = alloc_etherdev(0);
		int error;

		if (!dev)
			return -ENOMEM;
		SET_NETDEV_DEV(dev, &pci->dev);
		dev->netdev_ops = &representor_ops;
		error = register_netdev(dev);
		if (error) {
			free_netdev(dev);
			return error;
		}
		physical->representor = dev;
	}
	return pci_sriov_configure_simple(pci, count);
}

static void free_function(struct net_device *dev)
{
	struct function *function = netdev_priv(dev);

	kobject_put(function->device);
	kobject_put(function->class);
	free_netdev(dev);
}

static int probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	const bool is_ethernet = pci_physfn(pci)->bus->number != 1;
	struct net_device *dev = alloc_netdev(sizeof(struct function), is_ethernet ? "eth%d" : "ib%d",
					      NET_NAME_ENUM,
					      is_ethernet ? ether_setup : infiniband_setup);
	struct function *function;
	int error, vf;

	if (!dev)
		return -ENOMEM;
	function = netdev_priv(dev);
	for (vf = 0; vf < MAX_FUNCTIONS; vf++)
		function->vf[vf].link_state = IFLA_VF_LINK_STATE_DISABLE;
	SET_NETDEV_DEV(dev, &pci->dev);
	dev->netdev_ops = is_ethernet ? &ethernet_ops : &infiniband_ops;
	if (pci->is_virtfn)
		dev->netdev_ops = &virtual_ops;
	if (is_ethernet)
		eth_hw_addr_random(dev);
	if (is_ethernet && pci->is_virtfn)
		read_mac(pci, dev);
	pci_set_drvdata(pci, dev);

	error = pcim_enable_device(pci);
	if (!error && pci->is_virtfn)
		error = read_node_guid(pci, function);
	if (!error)
		error = register_netdev(dev);
	if (error)
		free_function(dev);
	return error;
}

static void remove(struct pci_dev *pci)
{
	struct net_device *dev = pci_get_drvdata(pci);

	if (pci->is_physfn)
		pci_disable_sriov(pci);
	remove_representor(netdev_priv(dev));
	unregister_netdev(dev);
	free_function(dev);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_REDHAT, 0x0010) }, {} };

static struct pci_driver fakehca_driver = {
	.name = "fakehca",
	.id_table = ids,
	.probe = probe,
	.remove = remove,
	.sriov_configure = configure_functions,
};
module_pci_driver(fakehca_driver);

MODULE_DESCRIPTION("An SR-IOV adapter for tests, on QEMU's NVMe controller");
MODULE_LICENSE("Dual BSD/GPL");
