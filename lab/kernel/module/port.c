// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The interface to the RDMA core: the adapter's registration, attributes, tables and events. */
#include <linux/module.h>
#include <rdma/ib_mad.h>

#include "adapter.h"

DEFINE_SPINLOCK(madproxy_lock);

/* The core allocates these for the driver, which has nothing to keep in them. */
struct protection_domain {
	struct ib_pd ib;
};

struct user_context {
	struct ib_ucontext ib;
};

static int query_device(struct ib_device *ib, struct ib_device_attr *attr, struct ib_udata *udata)
{
	*attr = (struct ib_device_attr){
		.sys_image_guid = to_adapter(ib)->port.system_guid,
		.kernel_cap_flags = IBK_LOCAL_DMA_LKEY,
		.max_mr_size = U32_MAX,
		.page_size_cap = PAGE_SIZE,
		.max_mr = INT_MAX,
		.max_qp = 65536,
		.max_qp_rd_atom = MAX_OUTSTANDING_READS,
		.max_qp_init_rd_atom = MAX_OUTSTANDING_READS,
		.max_mcast_grp = 1024,
		.max_mcast_qp_attach = 1024,
		.max_qp_wr = MAX_WORK_REQUESTS,
		.max_send_sge = MAX_SGE,
		.max_recv_sge = MAX_SGE,
		.max_sge_rd = MAX_SGE,
		.max_cq = INT_MAX,
		.max_cqe = MAX_COMPLETIONS,
		.max_pd = INT_MAX,
		.max_ah = INT_MAX,
		.max_pkeys = MADPROXY_PKEYS,
	};
	return 0;
}

static int query_port(struct ib_device *ib, u32 number, struct ib_port_attr *attr)
{
	struct adapter *adapter = to_adapter(ib);
	const struct madproxy_port *port = &adapter->port;
	unsigned long flags;

	spin_lock_irqsave(&madproxy_lock, flags);
	*attr = (struct ib_port_attr){
		.state = port->state,
		.phys_state = port->physical_state,
		.lid = port->lid,
		.lmc = port->lmc,
		.sm_lid = port->sm_lid,
		.sm_sl = port->sm_sl,
		.port_cap_flags = port->capabilities | adapter->kernel_capabilities,
		.gid_tbl_len = adapter->guid_count,
		.pkey_tbl_len = MADPROXY_PKEYS,
		.max_mtu = PORT_MTU,
		.active_mtu = PORT_MTU,
		.max_msg_sz = MAX_MESSAGE_SIZE,
		.active_width = IB_WIDTH_4X,
		.active_speed = IB_SPEED_SDR,
		.max_vl_num = 1,
		.subnet_timeout = 18,
	};
	spin_unlock_irqrestore(&madproxy_lock, flags);
	return 0;
}

static int get_port_immutable(struct ib_device *ib, u32 number, struct ib_port_immutable *fixed)
{
	fixed->gid_tbl_len = to_adapter(ib)->guid_count;
	fixed->pkey_tbl_len = MADPROXY_PKEYS;
	fixed->core_cap_flags = madproxy_get_core_capabilities();
	fixed->max_mad_size = MADPROXY_MAD_SIZE;
	return 0;
}

static int query_pkey(struct ib_device *ib, u32 number, u16 index, u16 *pkey)
{
	if (index >= MADPROXY_PKEYS)
		return -EINVAL;
	*pkey = READ_ONCE(to_adapter(ib)->port.pkeys[index]);
	return 0;
}

/* An empty slot is the prefix with a zero GUID, as a driver that reads GUIDInfo gives it. */
static int query_gid(struct ib_device *ib, u32 number, int index, union ib_gid *gid)
{
	const struct madproxy_port *port = &to_adapter(ib)->port;

	if (index < 0 || index >= to_adapter(ib)->guid_count)
		return -EINVAL;
	gid->global.subnet_prefix = READ_ONCE(port->subnet_prefix);
	gid->global.interface_id = READ_ONCE(port->guids[index]);
	return 0;
}

/* The capability bits show in sysfs, but are not sent to the simulated fabric. */
static int modify_port(struct ib_device *ib, u32 number, int mask, struct ib_port_modify *change)
{
	struct adapter *adapter = to_adapter(ib);

	spin_lock_irq(&madproxy_lock);
	adapter->kernel_capabilities |= change->set_port_cap_mask;
	adapter->kernel_capabilities &= ~change->clr_port_cap_mask;
	spin_unlock_irq(&madproxy_lock);
	return 0;
}

static int noop_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static int alloc_ucontext(struct ib_ucontext *context, struct ib_udata *udata)
{
	return 0;
}

static void noop_ucontext(struct ib_ucontext *context)
{
}

static const struct ib_device_ops port_ops = {
	.owner = THIS_MODULE,
	/*
	 * libibverbs opens only a device that it has a provider for. With ABI version 1, the provider
	 * ipathverbs implements every verb as a generic uverbs command, and maps no memory.
	 */
	.driver_id = RDMA_DRIVER_QIB,
	.uverbs_abi_ver = 1,

	.query_device = query_device,
	.query_port = query_port,
	.get_port_immutable = get_port_immutable,
	.query_pkey = query_pkey,
	.query_gid = query_gid,
	.modify_port = modify_port,
	.alloc_pd = noop_pd,
	.dealloc_pd = noop_pd,
	.alloc_ucontext = alloc_ucontext,
	.dealloc_ucontext = noop_ucontext,
	/* Without this, removing the adapter would wait until every program had closed it. */
	.disassociate_ucontext = noop_ucontext,
	INIT_RDMA_OBJ_SIZE(ib_pd, protection_domain, ib),
	INIT_RDMA_OBJ_SIZE(ib_ucontext, user_context, ib),
};

static int register_adapter(struct adapter *adapter)
{
	struct ib_device *ib = &adapter->ib;
	int error;

	adapter->guid_count = madproxy_get_guid_count();
	ib->node_type = RDMA_NODE_IB_CA;
	ib->node_guid = adapter->port.node_guid;
	ib->phys_port_cnt = 1;
	ib->num_comp_vectors = 1;
	strscpy(ib->node_desc, "madproxy", sizeof(ib->node_desc));
	ib_set_device_ops(ib, &port_ops);
	ib_set_device_ops(ib, &madproxy_completion_ops);
	ib_set_device_ops(ib, &madproxy_memory_ops);
	ib_set_device_ops(ib, &madproxy_qp_ops);
	ib_set_device_ops(ib, &madproxy_ud_ops);
	ib->uverbs_cmd_mask |= BIT_ULL(IB_USER_VERBS_CMD_POST_SEND) |
			       BIT_ULL(IB_USER_VERBS_CMD_POST_RECV) |
			       BIT_ULL(IB_USER_VERBS_CMD_POLL_CQ) |
			       BIT_ULL(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
	error = ib_register_device(ib, adapter->port.name, NULL);
	adapter->is_registered = !error;
	if (!error)
		adapter->iov = madproxy_add_iov(ib);
	return error;
}

void madproxy_remove_adapter(struct adapter *adapter)
{
	spin_lock_irq(&madproxy_lock);
	adapter->is_removed = true;
	spin_unlock_irq(&madproxy_lock);
	kobject_put(adapter->iov);
	if (adapter->is_registered)
		ib_unregister_device(&adapter->ib);
}

static void raise_event(struct adapter *adapter, enum ib_event_type type)
{
	struct ib_event event = { .device = &adapter->ib, .element.port_num = 1, .event = type };

	ib_dispatch_event(&event);
}

int madproxy_set_port(struct adapter *adapter, const struct madproxy_port *port)
{
	const struct madproxy_port old = adapter->port;
	const bool is_active = port->state == IB_PORT_ACTIVE;

	spin_lock_irq(&madproxy_lock);
	adapter->port = *port;
	spin_unlock_irq(&madproxy_lock);
	if (!adapter->is_registered)
		return register_adapter(adapter);
	/* The flush below also waits for the kernel's own SA queries, which need our caller. */
	if (!memcmp(&old, port, sizeof(old)))
		return 0;

	if (memcmp(old.pkeys, port->pkeys, sizeof(old.pkeys)))
		raise_event(adapter, IB_EVENT_PKEY_CHANGE);
	if (memcmp(old.guids, port->guids, sizeof(old.guids)) ||
	    old.subnet_prefix != port->subnet_prefix)
		raise_event(adapter, IB_EVENT_GID_CHANGE);
	if (old.lid != port->lid || old.lmc != port->lmc)
		raise_event(adapter, IB_EVENT_LID_CHANGE);
	if (old.sm_lid != port->sm_lid || old.sm_sl != port->sm_sl)
		raise_event(adapter, IB_EVENT_SM_CHANGE);
	if (old.reregistration_count != port->reregistration_count)
		raise_event(adapter, IB_EVENT_CLIENT_REREGISTER);
	if ((old.state == IB_PORT_ACTIVE) != is_active)
		raise_event(adapter, is_active ? IB_EVENT_PORT_ACTIVE : IB_EVENT_PORT_ERR);
	flush_workqueue(ib_wq); /* The core refreshes its caches there. */
	return 0;
}
