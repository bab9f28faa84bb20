// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The headers of a UD or RC packet, and the checks that the fabric and the receiver apply to them. */
#include "queues.h"

#define GRH_VERSION 6
#define GRH_NEXT_HEADER_BTH 0x1b
#define PKEY_FULL_MEMBER 0x8000

static bool is_active(const struct adapter *adapter)
{
	return adapter->port.state == IB_PORT_ACTIVE && !adapter->is_removed;
}

static bool has_lid(const struct madproxy_port *port, u32 lid)
{
	return lid >> port->lmc == port->lid >> port->lmc;
}

static bool has_gid(const struct adapter *adapter, const union ib_gid *gid)
{
	int index;

	if (gid->global.subnet_prefix != adapter->port.subnet_prefix || !gid->global.interface_id)
		return false;
	for (index = 0; index < adapter->guid_count; index++)
		if (adapter->port.guids[index] == gid->global.interface_id)
			return true;
	return false;
}

static bool do_pkeys_match(u16 first, u16 second)
{
	return (first & ~PKEY_FULL_MEMBER) && !((first ^ second) & ~PKEY_FULL_MEMBER) &&
	       ((first | second) & PKEY_FULL_MEMBER);
}

/*
 * Returns the name of the first check that a packet from `sender` to `receiver` fails, or NULL.
 * `receiver` is NULL if no QP has the packet's destination QPN. As in an adapter, the tables are read
 * for each packet, so a change of an entry affects every QP that has its index.
 */
const char *madproxy_check_route(const struct queue_pair *sender, const struct rdma_ah_attr *address,
				 const struct queue_pair *receiver, bool is_multicast)
{
	const struct adapter *source = to_adapter(sender->ib.device), *destination;
	const bool has_grh = address->ah_flags & IB_AH_GRH;

	if (!receiver || receiver->ib.qp_type != sender->ib.qp_type)
		return "QPN";
	destination = to_adapter(receiver->ib.device);
	if (!is_active(source) || !is_active(destination))
		return "port state";
	if (!is_multicast && !has_lid(&destination->port, rdma_ah_get_dlid(address)))
		return "DLID";
	if (has_grh && !source->port.guids[address->grh.sgid_index])
		return "SGID";
	if (has_grh && !is_multicast && !has_gid(destination, &address->grh.dgid))
		return "DGID";
	if (!do_pkeys_match(source->port.pkeys[sender->attr.pkey_index],
			    destination->port.pkeys[receiver->attr.pkey_index]))
		return "P_Key";
	if (receiver->attr.qp_state < IB_QPS_RTR || receiver->attr.qp_state == IB_QPS_ERR)
		return "QP state";
	return NULL;
}

void madproxy_log_drop(const struct queue_pair *sender, u32 destination_qpn, const char *check)
{
	static DEFINE_RATELIMIT_STATE(limit, HZ, 100);

	if (__ratelimit(&limit))
		pr_info("madproxy: %s: a packet from QP %#x to QP %#x failed the %s check\n",
			dev_name(&sender->ib.device->dev), sender->ib.qp_num, destination_qpn, check);
}

void madproxy_fill_grh(struct ib_grh *grh, const struct ib_global_route *route, const u8 *sgid)
{
	*grh = (struct ib_grh){
		.version_tclass_flow = cpu_to_be32(GRH_VERSION << 28 | route->traffic_class << 20 |
						   (route->flow_label & IB_GRH_FLOWLABEL_MASK)),
		.next_hdr = GRH_NEXT_HEADER_BTH,
		.hop_limit = route->hop_limit,
		.dgid = route->dgid,
	};
	memcpy(&grh->sgid, sgid, sizeof(grh->sgid));
}
