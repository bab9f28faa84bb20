/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Queue pairs and their work requests. */
#ifndef MADPROXY_QUEUES_H
#define MADPROXY_QUEUES_H

#include <linux/uio.h>

#include "adapter.h"

/* The indexes of a circular FIFO buffer. */
struct ring {
	unsigned int first;
	unsigned int count;
	unsigned int size;
};

static inline unsigned int ring_push(struct ring *ring)
{
	return (ring->first + ring->count++) % ring->size;
}

static inline unsigned int ring_pop(struct ring *ring)
{
	const unsigned int index = ring->first;

	ring->first = (index + 1) % ring->size;
	ring->count--;
	return index;
}

struct posted_receive {
	u64 wr_id;
	int sge_count;
	struct ib_sge sges[MAX_SGE];
};

/* A copy of a send work request of a UD or RC QP. */
struct posted_send {
	struct list_head node;
	struct ib_send_wr wr; /* Its sg_list points to `sges`. */
	struct ib_sge sges[MAX_SGE];
	u64 remote_address;
	u32 remote_key;
	enum ib_wc_status last_status; /* Of the last attempt. */
	unsigned long status_since;    /* In jiffies. */
	size_t length;
	u8 inline_data[];
};

struct queue_pair {
	struct ib_qp ib;
	struct ib_qp_attr attr; /* The result of all modify_qp calls, with the current PSNs. */
	bool is_user;
	bool signals_all;
	struct ring ring;
	struct posted_receive *receives;

	/* RC only. */
	struct list_head sends;
	unsigned int send_count;
	struct delayed_work retry_work;
	bool has_received;
};

struct address_handle {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
};

/* The kernel addresses of a work request's SGEs. */
struct buffer_list {
	int count;
	size_t length;
	struct kvec parts[MAX_SGE];
};

#define to_qp(pointer) container_of(pointer, struct queue_pair, ib)
#define to_ah(pointer) container_of(pointer, struct address_handle, ib)

static inline bool is_rdma(const struct ib_send_wr *wr)
{
	return wr->opcode != IB_WR_SEND && wr->opcode != IB_WR_SEND_WITH_IMM;
}

/* These take madproxy_lock, or do not need it. */
int madproxy_post_mads(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad);
struct posted_send *madproxy_copy_send(const struct queue_pair *qp, const struct ib_send_wr *wr);
void madproxy_retry_rc_sends(struct work_struct *work);

/* The caller of each of the following functions holds madproxy_lock. */

/* completions.c */
void madproxy_add_completion(struct ib_cq *cq, const struct ib_wc *wc);
void madproxy_discard_completions(struct ib_cq *cq, const struct ib_qp *qp);

/* memory.c */
bool madproxy_map_buffers(const struct queue_pair *qp, const struct ib_sge *sges, int sge_count,
			  int access, struct buffer_list *buffers);
void madproxy_copy_buffers(const struct buffer_list *destination, size_t offset,
			   const struct buffer_list *source);

/* packets.c */
const char *madproxy_check_route(const struct queue_pair *sender, const struct rdma_ah_attr *address,
				 const struct queue_pair *receiver, bool is_multicast);
void madproxy_log_drop(const struct queue_pair *sender, u32 destination_qpn, const char *check);
void madproxy_fill_grh(struct ib_grh *grh, const struct ib_global_route *route, const u8 *sgid);

/* queue_pairs.c */
struct queue_pair *madproxy_find_qp(u32 qpn);

/* rc.c */
int madproxy_post_rc_send(struct queue_pair *qp, struct posted_send *send);
void madproxy_process_rc_sends(struct queue_pair *qp);

/* ud.c */
void madproxy_post_ud_send(struct queue_pair *qp, const struct ib_ud_wr *ud, struct posted_send *send);
void madproxy_detach_groups(const struct queue_pair *qp, const union ib_gid *mgid);

/* work_requests.c */
bool madproxy_map_send(const struct queue_pair *qp, struct posted_send *send,
		       struct buffer_list *buffers);
void madproxy_complete_send(struct queue_pair *qp, struct posted_send *send, enum ib_wc_status status);
enum ib_wc_status madproxy_complete_receive(struct queue_pair *qp, const struct posted_send *send,
					    const struct buffer_list *payload, struct ib_grh *grh,
					    struct ib_wc wc);
void madproxy_flush_receives(struct queue_pair *qp);

#endif
