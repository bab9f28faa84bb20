// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The RC transport.
 *
 * A request that fails a check, or finds no receive posted, has no effect. It stays at the head of
 * its send queue, and is attempted again until the time that the QP's retry counts allow has passed.
 */
#include "queues.h"

#define PSN_MASK 0xffffff
#define ACK_TIMEOUT_UNIT_NS 4096ULL
#define INFINITE_RNR_RETRIES 7
#define RNR_INTERVAL_MS 10 /* Used instead of the responder's min_rnr_timer. */
#define RETRY_INTERVAL_MS 20

/* Checks the route of a request, and that of its acknowledgement. */
static const char *check_connection(const struct queue_pair *requester,
				    const struct queue_pair *responder)
{
	const char *failed_check =
		madproxy_check_route(requester, &requester->attr.ah_attr, responder, false);

	if (failed_check)
		return failed_check;
	if (responder->attr.dest_qp_num != requester->ib.qp_num)
		return "QPN";
	if ((requester->attr.sq_psn ^ responder->attr.rq_psn) & PSN_MASK)
		return "PSN";
	if (requester->attr.path_mtu != responder->attr.path_mtu)
		return "MTU";
	return madproxy_check_route(responder, &responder->attr.ah_attr, requester, false);
}

/* A CM treats this event as the RTU, which may have been lost. */
static void notify_established(struct queue_pair *qp)
{
	struct ib_event event = {
		.device = qp->ib.device, .element.qp = &qp->ib, .event = IB_EVENT_COMM_EST,
	};

	if (qp->attr.qp_state == IB_QPS_RTR && !qp->has_received && qp->ib.event_handler)
		qp->ib.event_handler(&event, qp->ib.qp_context);
	qp->has_received = true;
}

static enum ib_wc_status execute_rdma(const struct queue_pair *responder,
				      const struct posted_send *send, const struct buffer_list *local)
{
	const bool is_read = send->wr.opcode == IB_WR_RDMA_READ;
	const int access = is_read ? IB_ACCESS_REMOTE_READ : IB_ACCESS_REMOTE_WRITE;
	const struct ib_sge sge = { send->remote_address, send->length, send->remote_key };
	struct buffer_list remote;

	if (!(responder->attr.qp_access_flags & access) ||
	    (is_read && !responder->attr.max_dest_rd_atomic))
		return IB_WC_REM_INV_REQ_ERR;
	if (!madproxy_map_buffers(responder, &sge, 1, access, &remote))
		return IB_WC_REM_ACCESS_ERR;
	madproxy_copy_buffers(is_read ? local : &remote, 0, is_read ? &remote : local);
	return IB_WC_SUCCESS;
}

static void advance_psns(struct queue_pair *requester, struct queue_pair *responder, u32 length)
{
	const u32 packet_count = DIV_ROUND_UP(length, ib_mtu_enum_to_int(requester->attr.path_mtu));

	requester->attr.sq_psn = (requester->attr.sq_psn + max(packet_count, 1U)) & PSN_MASK;
	responder->attr.rq_psn = requester->attr.sq_psn;
}

/* Makes one attempt. The two RETRY_EXC statuses mean that it has had no effect. */
static enum ib_wc_status execute_send(struct queue_pair *requester, struct posted_send *send)
{
	struct queue_pair *responder = madproxy_find_qp(requester->attr.dest_qp_num);
	const char *failed_check = check_connection(requester, responder);
	const bool needs_receive = !is_rdma(&send->wr) || send->wr.opcode == IB_WR_RDMA_WRITE_WITH_IMM;
	enum ib_wc_status status = IB_WC_SUCCESS;
	struct buffer_list local;

	if (!madproxy_map_send(requester, send, &local))
		return IB_WC_LOC_PROT_ERR;
	if (failed_check) {
		if (send->last_status != IB_WC_RETRY_EXC_ERR)
			madproxy_log_drop(requester, requester->attr.dest_qp_num, failed_check);
		return IB_WC_RETRY_EXC_ERR;
	}
	notify_established(responder);
	if (needs_receive && !responder->ring.count)
		return IB_WC_RNR_RETRY_EXC_ERR;

	if (is_rdma(&send->wr))
		status = execute_rdma(responder, send, &local);
	if (!status && needs_receive &&
	    madproxy_complete_receive(responder, send, &local, NULL, (struct ib_wc){}))
		status = IB_WC_REM_INV_REQ_ERR;
	advance_psns(requester, responder, send->length);
	return status;
}

static bool should_retry(const struct queue_pair *qp, struct posted_send *send,
			 enum ib_wc_status status)
{
	u64 elapsed_ns;

	if (status != send->last_status)
		send->status_since = jiffies;
	send->last_status = status;
	elapsed_ns = jiffies_to_nsecs(jiffies - send->status_since);
	if (status == IB_WC_RNR_RETRY_EXC_ERR)
		return qp->attr.rnr_retry == INFINITE_RNR_RETRIES ||
		       elapsed_ns < (u64)qp->attr.rnr_retry * RNR_INTERVAL_MS * NSEC_PER_MSEC;
	return status == IB_WC_RETRY_EXC_ERR &&
	       (!qp->attr.timeout ||
		elapsed_ns < (ACK_TIMEOUT_UNIT_NS << qp->attr.timeout) * (qp->attr.retry_cnt + 1));
}

/* Executes the queued requests of `qp` in order, or flushes them if its state is not RTS. */
void madproxy_process_rc_sends(struct queue_pair *qp)
{
	struct posted_send *send, *next;

	list_for_each_entry_safe(send, next, &qp->sends, node) {
		const bool is_ready = qp->attr.qp_state == IB_QPS_RTS;
		const enum ib_wc_status status = is_ready ? execute_send(qp, send) : IB_WC_WR_FLUSH_ERR;

		if (should_retry(qp, send, status)) {
			schedule_delayed_work(&qp->retry_work, msecs_to_jiffies(RETRY_INTERVAL_MS));
			return;
		}
		if (is_ready && status)
			qp->attr.qp_state = IB_QPS_ERR;
		list_del(&send->node);
		qp->send_count--;
		madproxy_complete_send(qp, send, status);
		madproxy_flush_receives(qp);
	}
}

void madproxy_retry_rc_sends(struct work_struct *work)
{
	spin_lock_irq(&madproxy_lock);
	madproxy_process_rc_sends(container_of(work, struct queue_pair, retry_work.work));
	spin_unlock_irq(&madproxy_lock);
}

/* On success, the QP owns `send`. */
int madproxy_post_rc_send(struct queue_pair *qp, struct posted_send *send)
{
	if (qp->send_count >= qp->attr.cap.max_send_wr)
		return -ENOMEM;
	list_add_tail(&send->node, &qp->sends);
	qp->send_count++;
	madproxy_process_rc_sends(qp);
	return 0;
}
