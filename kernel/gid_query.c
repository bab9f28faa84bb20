// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * A GID table has the addresses of every network namespace, and madtund can inspect only the
 * interfaces of its own. This reports what the RDMA stack uses for any entry. It changes nothing.
 */
#include <linux/if_vlan.h>
#include <net/route.h>
#include <rdma/ib_cache.h>

#include "gid_query.h"

static int check_vlan(struct net_device *interface, struct netdev_nested_priv *walk)
{
	struct madtun_cm_gid_query *query = walk->data;

	if (is_vlan_dev(interface) && (vlan_dev_vlan_id(interface) != query->vlan_id ||
				       vlan_dev_vlan_proto(interface) != htons(ETH_P_8021Q) ||
				       is_vlan_dev(vlan_dev_priv(interface)->real_dev)))
		query->has_other_vlan = 1;
	return query->has_other_vlan;
}

static int store_first_interface(struct net_device *interface, struct netdev_nested_priv *walk)
{
	walk->data = interface;
	return 1;
}

/* The result is that of iboe_tos_to_sl(), which is not exported. */
static u8 get_service_level(struct net_device *interface, u8 tos)
{
	const u32 priority = rt_tos2priority(tos);
	struct netdev_nested_priv walk = { .data = interface };
	struct net_device *parent;

	if (!is_vlan_dev(interface))
		netdev_walk_all_lower_dev_rcu(interface, store_first_interface, &walk);
	interface = walk.data;
	parent = is_vlan_dev(interface) ? vlan_dev_real_dev(interface) : interface;
	if (netdev_get_num_tc(parent))
		return netdev_get_prio_tc_map(parent, priority);
	if (!is_vlan_dev(interface))
		return 0;
	return vlan_dev_get_egress_qos_mask(interface, priority) >> VLAN_PRIO_SHIFT;
}

static int describe_interface(const struct ib_gid_attr *entry, struct madtun_cm_gid_query *query)
{
	struct net_device *interface = rcu_dereference(entry->ndev);
	struct netdev_nested_priv walk = { .data = query };
	unsigned int index;

	if (!interface || rdma_read_gid_l2_fields(entry, &query->vlan_id, NULL))
		return -ENODEV;
	if (query->vlan_id >= VLAN_N_VID)
		query->vlan_id = 0;
	memcpy(query->gid, entry->gid.raw, sizeof(query->gid));
	query->ifindex = interface->ifindex;
	query->mtu = READ_ONCE(interface->mtu);
	query->has_other_vlan = 0;
	if (!check_vlan(interface, &walk))
		netdev_walk_all_lower_dev_rcu(interface, check_vlan, &walk);
	for (index = 0; index < ARRAY_SIZE(query->service_levels); index++)
		query->service_levels[index] = get_service_level(interface, index << 3);
	return 0;
}

int madtun_cm_query_gid(struct ib_device *device, struct madtun_cm_gid_query *query)
{
	const struct ib_gid_attr *entry;
	int error;

	entry = rdma_get_gid_attr(device, query->port_number, query->gid_index);
	if (IS_ERR(entry))
		return PTR_ERR(entry);
	rcu_read_lock();
	error = describe_interface(entry, query);
	rcu_read_unlock();
	rdma_put_gid_attr(entry);
	return error;
}
