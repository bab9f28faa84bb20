// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The UD transport: address handles, datagrams and multicast.
 *
 * A multicast datagram reaches every attached QP, including the sender's. There is no switch, so it
 * does not matter whether the QP's port has joined the group at the SA.
 */
#include "queues.h"

#define CONTROLLED_QKEY BIT(31) /* In a work request, this selects the QP's own Q_Key. */

struct group_attachment {
	struct list_head node;
	struct queue_pair *qp;
	union ib_gid mgid;
	u16 mlid;
};

static LIST_HEAD(group_attachments);

static int create_ah(struct ib_ah *ib, struct rdma_ah_init_attr *init, struct ib_udata *udata)
{
	to_ah(ib)->attr = *init->ah_attr;
	to_ah(ib)->attr.grh.sgid_attr = NULL; /* The core holds that reference. */
	return 0;
}

/* ib_mad calls this to match a response to its request. */
static int query_ah(struct ib_ah *ib, struct rdma_ah_attr *attr)
{
	*attr = to_ah(ib)->attr;
	return 0;
}

static int destroy_ah(struct ib_ah *ib, u32 flags)
{
	return 0;
}

static void deliver_datagram(const struct queue_pair *sender, const struct ib_ud_wr *ud,
			     const struct posted_send *send, const struct buffer_list *payload,
			     struct queue_pair *receiver)
{
	const struct rdma_ah_attr *address = &to_ah(ud->ah)->attr;
	const struct madproxy_port *source = &to_adapter(sender->ib.device)->port;
	const u32 qkey = ud->remote_qkey & CONTROLLED_QKEY ? sender->attr.qkey : ud->remote_qkey;
	const char *failed_check =
		madproxy_check_route(sender, address, receiver, ud->remote_qpn == IB_MULTICAST_QPN);
	struct ib_wc wc = {
		.src_qp = sender->ib.qp_num,
		.slid = source->lid | rdma_ah_get_path_bits(address),
		.sl = address->sl,
	};
	struct ib_grh grh = {};

	if (!failed_check && qkey != receiver->attr.qkey)
		failed_check = "Q_Key";
	if (!failed_check && !receiver->ring.count)
		failed_check = "posted receive";
	if (failed_check)
		return madproxy_log_drop(sender, ud->remote_qpn, failed_check);
	if (address->ah_flags & IB_AH_GRH) {
		const union ib_gid sgid = {
			.global = { source->subnet_prefix, source->guids[address->grh.sgid_index] }
		};

		madproxy_fill_grh(&grh, &address->grh, sgid.raw);
		wc.wc_flags = IB_WC_GRH;
	}
	madproxy_complete_receive(receiver, send, payload, &grh, wc);
}

static bool matches_group(const struct group_attachment *attachment,
			  const struct rdma_ah_attr *address)
{
	return (address->ah_flags & IB_AH_GRH) && attachment->mlid == rdma_ah_get_dlid(address) &&
	       !memcmp(&attachment->mgid, &address->grh.dgid, sizeof(attachment->mgid));
}

static enum ib_wc_status execute_send(struct queue_pair *sender, const struct ib_ud_wr *ud,
				      struct posted_send *send)
{
	const struct group_attachment *attachment;
	struct buffer_list payload;

	if (sender->attr.qp_state == IB_QPS_ERR)
		return IB_WC_WR_FLUSH_ERR;
	if (!madproxy_map_send(sender, send, &payload))
		return IB_WC_LOC_PROT_ERR;
	if (payload.length > ib_mtu_enum_to_int(PORT_MTU))
		return IB_WC_LOC_LEN_ERR;
	if (ud->remote_qpn != IB_MULTICAST_QPN) {
		deliver_datagram(sender, ud, send, &payload, madproxy_find_qp(ud->remote_qpn));
		return IB_WC_SUCCESS;
	}
	list_for_each_entry(attachment, &group_attachments, node)
		if (matches_group(attachment, &to_ah(ud->ah)->attr))
			deliver_datagram(sender, ud, send, &payload, attachment->qp);
	return IB_WC_SUCCESS;
}

/* `send` is the copy of `ud`, and is freed. */
void madproxy_post_ud_send(struct queue_pair *qp, const struct ib_ud_wr *ud, struct posted_send *send)
{
	madproxy_complete_send(qp, send, execute_send(qp, ud, send));
}

/* Detaches `qp` from `mgid`, or from every group if that is NULL. */
void madproxy_detach_groups(const struct queue_pair *qp, const union ib_gid *mgid)
{
	struct group_attachment *attachment, *next;

	list_for_each_entry_safe(attachment, next, &group_attachments, node) {
		if (attachment->qp != qp || (mgid && memcmp(&attachment->mgid, mgid, sizeof(*mgid))))
			continue;
		list_del(&attachment->node);
		kfree(attachment);
	}
}

static int attach_mcast(struct ib_qp *qp, union ib_gid *mgid, u16 mlid)
{
	struct group_attachment *attachment = kmalloc(sizeof(*attachment), GFP_KERNEL);

	if (!attachment)
		return -ENOMEM;
	*attachment = (struct group_attachment){ .qp = to_qp(qp), .mgid = *mgid, .mlid = mlid };
	spin_lock_irq(&madproxy_lock);
	madproxy_detach_groups(to_qp(qp), mgid);
	list_add_tail(&attachment->node, &group_attachments);
	spin_unlock_irq(&madproxy_lock);
	return 0;
}

static int detach_mcast(struct ib_qp *qp, union ib_gid *mgid, u16 mlid)
{
	spin_lock_irq(&madproxy_lock);
	madproxy_detach_groups(to_qp(qp), mgid);
	spin_unlock_irq(&madproxy_lock);
	return 0;
}

const struct ib_device_ops madproxy_ud_ops = {
	.create_ah = create_ah,
	.create_user_ah = create_ah,
	.query_ah = query_ah,
	.destroy_ah = destroy_ah,
	.attach_mcast = attach_mcast,
	.detach_mcast = detach_mcast,
	INIT_RDMA_OBJ_SIZE(ib_ah, address_handle, ib),
};
