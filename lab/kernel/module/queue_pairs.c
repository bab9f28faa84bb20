// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The verbs of a queue pair: its creation, attributes and states, and posting to its queues. */
#include <rdma/restrack.h>

#include "queues.h"

#define FIRST_DATA_QPN 0x40
#define MAX_ACK_TIMEOUT 31

/* The UD and RC QPs of all adapters, by QPN, so that a wrong LID cannot select another QP. */
static DEFINE_XARRAY_ALLOC(data_qps);
static u32 next_qpn;

struct queue_pair *madproxy_find_qp(u32 qpn)
{
	return xa_load(&data_qps, qpn);
}

static bool is_mad_qp(const struct ib_qp *qp)
{
	return qp->qp_type == IB_QPT_SMI || qp->qp_type == IB_QPT_GSI;
}

static int register_qp(struct queue_pair *qp)
{
	struct ib_qp *ib = &qp->ib;

	if (!is_mad_qp(ib))
		return min(0, xa_alloc_cyclic(&data_qps, &ib->qp_num, qp,
					      XA_LIMIT(FIRST_DATA_QPN, IB_MULTICAST_QPN - 1),
					      &next_qpn, GFP_KERNEL));
	ib->qp_num = ib->qp_type == IB_QPT_GSI;
	spin_lock_irq(&madproxy_lock);
	to_adapter(ib->device)->mad_qps[ib->qp_num] = qp;
	spin_unlock_irq(&madproxy_lock);
	return 0;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *init, struct ib_udata *udata)
{
	const bool is_data_qp = ib->qp_type == IB_QPT_UD || ib->qp_type == IB_QPT_RC;
	const struct ib_qp_cap *cap = &init->cap;
	struct queue_pair *qp = to_qp(ib);
	int error;

	if (init->create_flags || init->srq || !(is_data_qp || (is_mad_qp(ib) && !udata)))
		return -EOPNOTSUPP;
	if (max(cap->max_send_wr, cap->max_recv_wr) > MAX_WORK_REQUESTS ||
	    max(cap->max_send_sge, cap->max_recv_sge) > MAX_SGE ||
	    cap->max_inline_data > MAX_INLINE_DATA)
		return -EINVAL;
	qp->attr.cap = *cap;
	qp->is_user = udata;
	qp->signals_all = init->sq_sig_type == IB_SIGNAL_ALL_WR;
	INIT_LIST_HEAD(&qp->sends);
	INIT_DELAYED_WORK(&qp->retry_work, madproxy_retry_rc_sends);
	qp->ring.size = max(cap->max_recv_wr, 1U);
	qp->receives = kvcalloc(qp->ring.size, sizeof(*qp->receives), GFP_KERNEL);
	error = qp->receives ? register_qp(qp) : -ENOMEM;
	if (error)
		kvfree(qp->receives);
	return error;
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *udata)
{
	struct queue_pair *qp = to_qp(ib);

	spin_lock_irq(&madproxy_lock);
	if (is_mad_qp(ib))
		to_adapter(ib->device)->mad_qps[ib->qp_num] = NULL;
	else
		xa_erase(&data_qps, ib->qp_num);
	madproxy_detach_groups(qp, NULL);
	qp->attr.qp_state = IB_QPS_RESET;
	madproxy_process_rc_sends(qp);
	madproxy_discard_completions(ib->send_cq, ib);
	madproxy_discard_completions(ib->recv_cq, ib);
	spin_unlock_irq(&madproxy_lock);
	cancel_delayed_work_sync(&qp->retry_work);
	kvfree(qp->receives);
	return 0;
}

/* Call after a change of the state or receive queue of `qp`, which may unblock its peer too. */
static void process_queues(struct queue_pair *qp)
{
	struct queue_pair *peer = madproxy_find_qp(qp->attr.dest_qp_num);

	madproxy_process_rc_sends(qp);
	madproxy_flush_receives(qp);
	if (peer)
		madproxy_process_rc_sends(peer);
}

static void merge_attributes(struct ib_qp_attr *merged, const struct ib_qp_attr *attr, int mask)
{
#define MERGE(bit, field) (merged->field = mask & (bit) ? attr->field : merged->field)
	MERGE(IB_QP_STATE, qp_state);
	MERGE(IB_QP_ACCESS_FLAGS, qp_access_flags);
	MERGE(IB_QP_PKEY_INDEX, pkey_index);
	MERGE(IB_QP_PORT, port_num);
	MERGE(IB_QP_QKEY, qkey);
	MERGE(IB_QP_AV, ah_attr);
	MERGE(IB_QP_PATH_MTU, path_mtu);
	MERGE(IB_QP_TIMEOUT, timeout);
	MERGE(IB_QP_RETRY_CNT, retry_cnt);
	MERGE(IB_QP_RNR_RETRY, rnr_retry);
	MERGE(IB_QP_MIN_RNR_TIMER, min_rnr_timer);
	MERGE(IB_QP_RQ_PSN, rq_psn);
	MERGE(IB_QP_SQ_PSN, sq_psn);
	MERGE(IB_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
	MERGE(IB_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	MERGE(IB_QP_DEST_QPN, dest_qp_num);
#undef MERGE
	merged->ah_attr.grh.sgid_attr = NULL; /* The core holds that reference. */
}

/* The core has checked the port and the SGID index. */
static bool are_attributes_valid(const struct ib_qp_attr *attr, int mask)
{
	return (!(mask & IB_QP_PKEY_INDEX) || attr->pkey_index < MADPROXY_PKEYS) &&
	       (!(mask & IB_QP_TIMEOUT) || attr->timeout <= MAX_ACK_TIMEOUT) &&
	       (!(mask & IB_QP_PATH_MTU) ||
		(attr->path_mtu >= IB_MTU_256 && attr->path_mtu <= PORT_MTU));
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	struct queue_pair *qp = to_qp(ib);
	enum ib_qp_state next_state;
	bool is_valid;

	/* ib_mad takes each QP straight to RTS and leaves it there, so those QPs have no state. */
	if (is_mad_qp(ib))
		return 0;
	spin_lock_irq(&madproxy_lock);
	next_state = mask & IB_QP_STATE ? attr->qp_state : qp->attr.qp_state;
	is_valid = are_attributes_valid(attr, mask) &&
		   ib_modify_qp_is_ok(qp->attr.qp_state, next_state, ib->qp_type, mask);
	if (is_valid) {
		merge_attributes(&qp->attr, attr, mask);
		if (next_state == IB_QPS_RESET)
			qp->has_received = false;
		process_queues(qp);
	}
	spin_unlock_irq(&madproxy_lock);
	return is_valid ? 0 : -EINVAL;
}

static int query_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_qp_init_attr *init)
{
	const struct queue_pair *qp = to_qp(ib);

	spin_lock_irq(&madproxy_lock);
	*attr = qp->attr;
	spin_unlock_irq(&madproxy_lock);
	attr->cur_qp_state = attr->qp_state;
	*init = (struct ib_qp_init_attr){
		.cap = attr->cap,
		.qp_type = ib->qp_type,
		.sq_sig_type = qp->signals_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR,
	};
	return 0;
}

/* `rdma -dd resource show qp` prints these, so that a test can see the path of any program's QP. */
static int fill_res_qp_entry(struct sk_buff *message, struct ib_qp *ib)
{
	const struct ib_qp_attr *attr = &to_qp(ib)->attr;
	struct nlattr *table = nla_nest_start(message, RDMA_NLDEV_ATTR_DRIVER);

	if (!table ||
	    rdma_nl_put_driver_u32(message, "pkey",
				   to_adapter(ib->device)->port.pkeys[attr->pkey_index]) ||
	    rdma_nl_put_driver_u32(message, "sl", attr->ah_attr.sl) ||
	    rdma_nl_put_driver_u32(message, "mtu", max(ib_mtu_enum_to_int(attr->path_mtu), 0)) ||
	    rdma_nl_put_driver_u32(message, "rate", attr->ah_attr.static_rate))
		return -EMSGSIZE;
	nla_nest_end(message, table);
	return 0;
}

static bool is_receive_valid(const struct queue_pair *qp, const struct ib_recv_wr *wr)
{
	if (is_mad_qp(&qp->ib))
		return wr->num_sge == 1 &&
		       wr->sg_list->length >= sizeof(struct ib_grh) + MADPROXY_MAD_SIZE;
	return (u32)wr->num_sge <= qp->attr.cap.max_recv_sge && qp->attr.qp_state != IB_QPS_RESET;
}

static int add_receive(struct queue_pair *qp, const struct ib_recv_wr *wr)
{
	struct posted_receive *receive;

	if (!is_receive_valid(qp, wr))
		return -EINVAL;
	if (qp->ring.count == qp->ring.size)
		return -ENOMEM;
	receive = &qp->receives[ring_push(&qp->ring)];
	receive->wr_id = wr->wr_id;
	receive->sge_count = wr->num_sge;
	memcpy(receive->sges, wr->sg_list, wr->num_sge * sizeof(*wr->sg_list));
	return 0;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	unsigned long flags;
	int error = 0;

	spin_lock_irqsave(&madproxy_lock, flags);
	while (wr && !(error = add_receive(to_qp(ib), wr)))
		wr = wr->next;
	if (!is_mad_qp(ib))
		process_queues(to_qp(ib));
	spin_unlock_irqrestore(&madproxy_lock, flags);
	*bad = wr;
	return error;
}

static int add_send(struct queue_pair *qp, const struct ib_send_wr *wr)
{
	struct posted_send *send = madproxy_copy_send(qp, wr);
	unsigned long flags;
	int error = 0;

	if (IS_ERR(send))
		return PTR_ERR(send);
	spin_lock_irqsave(&madproxy_lock, flags);
	if (qp->attr.qp_state < IB_QPS_RTS)
		error = -EINVAL;
	else if (qp->ib.qp_type == IB_QPT_UD)
		madproxy_post_ud_send(qp, ud_wr(wr), send);
	else
		error = madproxy_post_rc_send(qp, send);
	spin_unlock_irqrestore(&madproxy_lock, flags);
	if (error)
		kfree(send);
	return error;
}

static int post_send(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	int error = 0;

	if (is_mad_qp(ib))
		return madproxy_post_mads(ib, wr, bad);
	while (wr && !(error = add_send(to_qp(ib), wr)))
		wr = wr->next;
	*bad = wr;
	return error;
}

const struct ib_device_ops madproxy_qp_ops = {
	.create_qp = create_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.destroy_qp = destroy_qp,
	.fill_res_qp_entry = fill_res_qp_entry,
	.post_send = post_send,
	.post_recv = post_recv,
	INIT_RDMA_OBJ_SIZE(ib_qp, queue_pair, ib),
};
