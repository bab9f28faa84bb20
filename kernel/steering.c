// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * Lets ib_cm and madtund receive CM MADs on the same port.
 *
 * find_mad_agent() selects an agent by class version, class and method. ib_cm registers for class
 * version 2, and madtund for MADTUN_CM_CLASS_VERSION, so neither excludes the other. This module
 * changes the class version of a received CM MAD that matches a rule, in a probe on the tracepoint
 * that precedes find_mad_agent(). It sends nothing, and madtund decides all of the rules.
 */
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/tracepoint.h>
#include <net/ipv6.h>
#include <rdma/ib_cm.h>
#include <rdma/ibta_vol1_c12.h>
#include <rdma/opa_smi.h>

#include "gid_query.h"
#include "rules.h"

/* The event header provides the compile-time check of the probe's signature. */
struct ib_mad_agent_private;
struct ib_mad_qp_info;
struct ib_mad_send_wr_private;
#pragma GCC diagnostic ignored "-Wunused-function"
#include <trace/events/ib_mad.h>

#define CM_CLASS_VERSION 2
#define PARTITION_MASK 0x7fff

enum { CM_REQ = 0x10, CM_REJ = 0x12, CM_SIDR_REQ = 0x17, CM_SIDR_REP = 0x18 };

/* The start of the private data in a request of the RDMA IP CM Service. */
struct ip_cm_header {
	u8 version;
	u8 ip_version; /* In its upper four bits. */
	__be16 source_port;
	struct in6_addr source, destination; /* An IPv4 address is in the last four bytes. */
};

static struct tracepoint *receive_tracepoint;

static struct madtun_cm_rule make_key(const struct ib_qp *qp, enum madtun_cm_rule_type type)
{
	return (struct madtun_cm_rule){ qp->device->node_guid, qp->port, type };
}

static bool match_gid(const struct ib_qp *qp, union ib_gid gid)
{
	struct madtun_cm_rule key = make_key(qp, MADTUN_CM_GID);

	if (!rdma_protocol_roce(qp->device, qp->port))
		gid.global.subnet_prefix = 0;
	memcpy(key.address, gid.raw, sizeof(key.address));
	return madtun_cm_has_rule(&key);
}

/* This selects the network type as ib_init_ah_attr_from_wc() does. */
static bool match_destination(const struct ib_wc *wc, const struct ib_mad_hdr *mad)
{
	/* A UD receive buffer has the network header in the 40 bytes before the payload. */
	const union rdma_network_hdr *header = (const void *)mad - sizeof(struct ib_grh);
	const bool is_roce = rdma_protocol_roce(wc->qp->device, wc->qp->port);
	enum rdma_network_type network_type = RDMA_NETWORK_IB;
	union ib_gid source, destination;

	if (!(wc->wc_flags & IB_WC_GRH))
		return false;
	if (is_roce && (wc->wc_flags & IB_WC_WITH_NETWORK_HDR_TYPE))
		network_type = wc->network_hdr_type;
	else if (is_roce && ib_get_rdma_header_version(header) == 4)
		network_type = RDMA_NETWORK_IPV4;
	return !ib_get_gids_from_rdma_hdr(header, network_type, &source, &destination) &&
	       match_gid(wc->qp, destination);
}

/* The protocol byte after 0x01 may have any value. 0x0002 is RDMA_PS_IPOIB. */
static bool is_ip_service(u64 service_id)
{
	return service_id >> 24 == 0x01 || service_id >> 16 == 0x0002;
}

/* If header is NULL, the address is zero. */
static bool match_ip_address(const struct ib_qp *qp, u16 pkey, const struct ip_cm_header *header)
{
	struct madtun_cm_rule key = make_key(qp, MADTUN_CM_IP_ADDRESS);
	struct in6_addr address = {};

	if (header && header->ip_version >> 4 == 4)
		ipv6_addr_set_v4mapped(header->destination.s6_addr32[3], &address);
	else if (header && header->ip_version >> 4 == 6 && !ipv6_addr_any(&header->destination))
		address = header->destination;
	else if (header)
		return false;
	key.partition = cpu_to_be16(pkey & PARTITION_MASK);
	memcpy(key.address, &address, sizeof(key.address));
	return madtun_cm_has_rule(&key);
}

static bool match_req(const struct ib_qp *qp, struct cm_req_msg *req)
{
	return match_gid(qp, *IBA_GET_MEM_PTR(CM_REQ_PRIMARY_REMOTE_PORT_GID, req)) ||
	       (is_ip_service(IBA_GET(CM_REQ_SERVICE_ID, req)) &&
		match_ip_address(qp, IBA_GET(CM_REQ_PARTITION_KEY, req),
				 IBA_GET_MEM_PTR(CM_REQ_PRIVATE_DATA, req)));
}

static bool match_sidr_req(const struct ib_qp *qp, struct cm_sidr_req_msg *req)
{
	const bool has_header = is_ip_service(IBA_GET(CM_SIDR_REQ_SERVICEID, req));

	return match_ip_address(qp, IBA_GET(CM_SIDR_REQ_PARTITION_KEY, req),
				has_header ? IBA_GET_MEM_PTR(CM_SIDR_REQ_PRIVATE_DATA, req) : NULL);
}

static bool match_local_id(const struct ib_qp *qp, u32 comm_id)
{
	struct madtun_cm_rule key = make_key(qp, MADTUN_CM_LOCAL_ID);

	key.comm_id = cpu_to_be32(comm_id);
	return madtun_cm_has_rule(&key);
}

static bool match_timeout_rej(const struct ib_qp *qp, struct cm_rej_msg *rej)
{
	struct madtun_cm_rule key = make_key(qp, MADTUN_CM_REMOTE_ID);

	key.comm_id = cpu_to_be32(IBA_GET(CM_REJ_LOCAL_COMM_ID, rej));
	memcpy(key.address + sizeof(__be64), IBA_GET_MEM_PTR(CM_REJ_ARI, rej), sizeof(__be64));
	return IBA_GET(CM_REJ_REASON, rej) == IB_CM_REJ_TIMEOUT && madtun_cm_has_rule(&key);
}

static bool match_mad(const struct ib_wc *wc, struct ib_mad_hdr *header)
{
	const u16 attribute = be16_to_cpu(header->attr_id);
	struct cm_rej_msg *rej = (void *)header;
	u32 recipient_id;

	if (attribute == CM_REQ)
		return match_destination(wc, header) || match_req(wc->qp, (void *)header);
	if (attribute == CM_SIDR_REQ)
		return match_destination(wc, header) || match_sidr_req(wc->qp, (void *)header);
	/* Every other message starts with the same two IDs as a REJ, or with the request ID. */
	recipient_id = attribute == CM_SIDR_REP ? IBA_GET(CM_REJ_LOCAL_COMM_ID, rej) :
						  IBA_GET(CM_REJ_REMOTE_COMM_ID, rej);
	if (recipient_id)
		return match_local_id(wc->qp, recipient_id);
	return match_destination(wc, header) ||
	       (attribute == CM_REJ && match_timeout_rej(wc->qp, rej));
}

static void steer_received_mad(void *unused, struct ib_mad_qp_info *qp_info, struct ib_wc *wc,
			       struct ib_mad_hdr *header)
{
	if (header->mgmt_class == IB_MGMT_CLASS_CM && header->class_version == CM_CLASS_VERSION &&
	    header->method == IB_MGMT_METHOD_SEND && wc->qp &&
	    rdma_is_port_valid(wc->qp->device, wc->qp->port) && match_mad(wc, header))
		header->class_version = MADTUN_CM_CLASS_VERSION;
}

static long handle_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	if (command == MADTUN_CM_QUERY_GID)
		return madtun_cm_handle_gid_ioctl((void __user *)argument);
	return madtun_cm_handle_rule_ioctl(command, (void __user *)argument);
}

static const struct file_operations control_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = handle_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice control_device = {
	.minor = MADTUN_CM_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &control_operations,
	.mode = 0600,
};

static void match_tracepoint(struct tracepoint *tracepoint, void *unused)
{
	if (!strcmp(tracepoint->name, "ib_mad_recv_done_handler"))
		receive_tracepoint = tracepoint;
}

static int search_module(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = ((struct tp_module *)data)->mod;
	unsigned int index;

	for (index = 0; state == MODULE_STATE_COMING && index < module->num_tracepoints; index++)
		match_tracepoint(tracepoint_ptr_deref(&module->tracepoints_ptrs[index]), NULL);
	return NOTIFY_OK;
}

/*
 * The tracepoint is not exported. Registering a notifier calls it for each loaded module. The
 * result stays valid, because this module's use of ib_core's symbols prevents unloading ib_core.
 */
static void find_receive_tracepoint(void)
{
	struct notifier_block block = { .notifier_call = search_module };

	for_each_kernel_tracepoint(match_tracepoint, NULL);
	if (!register_tracepoint_module_notifier(&block))
		unregister_tracepoint_module_notifier(&block);
}

static void unregister_probe(void)
{
	tracepoint_probe_unregister(receive_tracepoint, steer_received_mad, NULL);
	tracepoint_synchronize_unregister();
}

static int __init madtun_cm_init(void)
{
	int error;

	check_trace_callback_type_ib_mad_recv_done_handler(steer_received_mad);
	find_receive_tracepoint();
	if (!receive_tracepoint) {
		pr_err("madtun_cm: ib_core has no tracepoint ib_mad_recv_done_handler\n");
		return -ENOENT;
	}
	error = madtun_cm_init_rules();
	if (error)
		return error;
	error = tracepoint_probe_register(receive_tracepoint, steer_received_mad, NULL);
	if (error)
		goto destroy_rules;
	error = misc_register(&control_device);
	if (!error)
		return 0;
	pr_err("madtun_cm: cannot register misc device minor %d: error %d\n", MADTUN_CM_MINOR, error);
	unregister_probe();
destroy_rules:
	madtun_cm_destroy_rules();
	return error;
}

static void __exit madtun_cm_exit(void)
{
	misc_deregister(&control_device);
	unregister_probe();
	madtun_cm_destroy_rules();
}

module_init(madtun_cm_init);
module_exit(madtun_cm_exit);
MODULE_DESCRIPTION("Steers the CM MADs of madtun's VFs away from ib_cm");
MODULE_LICENSE("Dual BSD/GPL");
