// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* What UD and RC QPs have in common: copying, mapping and completing a work request. */
#include <linux/uaccess.h>

#include "queues.h"

/* A user QP's caller is its process, so inline data can be copied from user space. */
struct posted_send *madproxy_copy_send(const struct queue_pair *qp, const struct ib_send_wr *wr)
{
	const bool is_inline = wr->send_flags & IB_SEND_INLINE;
	struct posted_send *send;
	size_t length = 0;
	int index;

	if (wr->opcode > IB_WR_RDMA_READ || (u32)wr->num_sge > qp->attr.cap.max_send_sge ||
	    (is_rdma(wr) && qp->ib.qp_type != IB_QPT_RC) || (is_inline && !qp->is_user))
		return ERR_PTR(-EINVAL);
	for (index = 0; index < wr->num_sge; index++)
		length += wr->sg_list[index].length;
	if (length > (is_inline ? qp->attr.cap.max_inline_data : MAX_MESSAGE_SIZE))
		return ERR_PTR(-EINVAL);
	send = kzalloc(struct_size(send, inline_data, is_inline ? length : 0),
		       qp->is_user ? GFP_KERNEL : GFP_ATOMIC);
	if (!send)
		return ERR_PTR(-ENOMEM);
	send->wr = *wr;
	send->wr.sg_list = send->sges;
	if (is_rdma(wr)) {
		send->remote_address = rdma_wr(wr)->remote_addr;
		send->remote_key = rdma_wr(wr)->rkey;
	}
	for (index = 0; index < wr->num_sge; index++) {
		const struct ib_sge *sge = &wr->sg_list[index];

		if (is_inline && copy_from_user(send->inline_data + send->length,
						u64_to_user_ptr(sge->addr), sge->length)) {
			kfree(send);
			return ERR_PTR(-EFAULT);
		}
		send->sges[index] = *sge;
		send->length += sge->length;
	}
	return send;
}

bool madproxy_map_send(const struct queue_pair *qp, struct posted_send *send,
		       struct buffer_list *buffers)
{
	const int access = send->wr.opcode == IB_WR_RDMA_READ ? IB_ACCESS_LOCAL_WRITE : 0;

	if (!(send->wr.send_flags & IB_SEND_INLINE))
		return madproxy_map_buffers(qp, send->sges, send->wr.num_sge, access, buffers);
	*buffers = (struct buffer_list){ 1, send->length, { { send->inline_data, send->length } } };
	return true;
}

/* Frees `send`. */
void madproxy_complete_send(struct queue_pair *qp, struct posted_send *send, enum ib_wc_status status)
{
	struct ib_wc wc = {
		.wr_id = send->wr.wr_id,
		.qp = &qp->ib,
		.status = status,
		.opcode = IB_WC_SEND,
		.byte_len = send->length,
	};

	if (is_rdma(&send->wr))
		wc.opcode = send->wr.opcode == IB_WR_RDMA_READ ? IB_WC_RDMA_READ : IB_WC_RDMA_WRITE;
	if (qp->attr.qp_state != IB_QPS_RESET &&
	    (status || qp->signals_all || (send->wr.send_flags & IB_SEND_SIGNALED)))
		madproxy_add_completion(qp->ib.send_cq, &wc);
	kfree(send);
}

static enum ib_wc_status fill_receive(const struct queue_pair *qp,
				      const struct posted_receive *receive,
				      const struct buffer_list *payload, struct ib_grh *grh)
{
	const size_t offset = grh ? sizeof(*grh) : 0;
	struct buffer_list buffers;

	if (!madproxy_map_buffers(qp, receive->sges, receive->sge_count, IB_ACCESS_LOCAL_WRITE,
				  &buffers))
		return IB_WC_LOC_PROT_ERR;
	if (buffers.length < offset + payload->length)
		return IB_WC_LOC_LEN_ERR;
	if (grh)
		madproxy_copy_buffers(&buffers, 0,
				      &(struct buffer_list){ 1, offset, { { grh, offset } } });
	madproxy_copy_buffers(&buffers, offset, payload);
	return IB_WC_SUCCESS;
}

/*
 * Consumes one receive of `qp` for `send`, and returns its status. `grh` is NULL for RC, and `wc` has
 * the fields that only UD sets.
 */
enum ib_wc_status madproxy_complete_receive(struct queue_pair *qp, const struct posted_send *send,
					    const struct buffer_list *payload, struct ib_grh *grh,
					    struct ib_wc wc)
{
	const struct posted_receive *receive = &qp->receives[ring_pop(&qp->ring)];

	wc.wr_id = receive->wr_id;
	wc.qp = &qp->ib;
	wc.opcode = is_rdma(&send->wr) ? IB_WC_RECV_RDMA_WITH_IMM : IB_WC_RECV;
	wc.byte_len = (grh ? sizeof(*grh) : 0) + send->length;
	wc.port_num = 1;
	if (send->wr.opcode != IB_WR_SEND) {
		wc.wc_flags |= IB_WC_WITH_IMM;
		wc.ex.imm_data = send->wr.ex.imm_data;
	}
	if (!is_rdma(&send->wr))
		wc.status = fill_receive(qp, receive, payload, grh);
	madproxy_add_completion(qp->ib.recv_cq, &wc);
	return wc.status;
}

/* Empties the receive queue if the QP's state is RESET or ERR. */
void madproxy_flush_receives(struct queue_pair *qp)
{
	if (qp->attr.qp_state == IB_QPS_RESET)
		qp->ring.count = 0;
	while (qp->attr.qp_state == IB_QPS_ERR && qp->ring.count) {
		const struct ib_wc wc = {
			.wr_id = qp->receives[ring_pop(&qp->ring)].wr_id,
			.qp = &qp->ib,
			.opcode = IB_WC_RECV,
			.status = IB_WC_WR_FLUSH_ERR,
		};

		madproxy_add_completion(qp->ib.recv_cq, &wc);
	}
}
