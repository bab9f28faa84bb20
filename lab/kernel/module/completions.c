// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* Completion queues. */
#include <linux/version.h>

#include "queues.h"

struct completion_queue {
	struct ib_cq ib;
	bool is_armed;
	struct work_struct notify_work;
	struct ring ring;
	struct ib_wc *entries;
};

#define to_cq(pointer) container_of(pointer, struct completion_queue, ib)

/* IPoIB's handler raises a softirq, which runs when bottom halves are enabled again. */
static void notify_consumer(struct work_struct *work)
{
	struct ib_cq *cq = &container_of(work, struct completion_queue, notify_work)->ib;

	local_bh_disable();
	cq->comp_handler(cq, cq->cq_context);
	local_bh_enable();
}

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *bundle)
#else
static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr, struct ib_udata *udata)
#endif
{
	struct completion_queue *cq = to_cq(ib);

	if (!attr->cqe || attr->cqe > MAX_COMPLETIONS)
		return -EINVAL;
	INIT_WORK(&cq->notify_work, notify_consumer);
	ib->cqe = attr->cqe;
	cq->ring.size = attr->cqe;
	cq->entries = kvcalloc(attr->cqe, sizeof(*cq->entries), GFP_KERNEL);
	return cq->entries ? 0 : -ENOMEM;
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *udata)
{
	cancel_work_sync(&to_cq(ib)->notify_work);
	kvfree(to_cq(ib)->entries);
	return 0;
}

static int poll_cq(struct ib_cq *ib, int max_count, struct ib_wc *wc)
{
	struct completion_queue *cq = to_cq(ib);
	unsigned long flags;
	int count = 0;

	spin_lock_irqsave(&madproxy_lock, flags);
	while (count < max_count && cq->ring.count) {
		wc[count] = cq->entries[ring_pop(&cq->ring)];
		if (wc[count].qp) /* Otherwise its QP has been destroyed. */
			count++;
	}
	spin_unlock_irqrestore(&madproxy_lock, flags);
	return count;
}

static int req_notify_cq(struct ib_cq *ib, enum ib_cq_notify_flags how)
{
	unsigned long flags;
	bool has_missed;

	spin_lock_irqsave(&madproxy_lock, flags);
	to_cq(ib)->is_armed = true;
	has_missed = (how & IB_CQ_REPORT_MISSED_EVENTS) && to_cq(ib)->ring.count;
	spin_unlock_irqrestore(&madproxy_lock, flags);
	return has_missed;
}

void madproxy_add_completion(struct ib_cq *ib, const struct ib_wc *wc)
{
	struct completion_queue *cq = to_cq(ib);

	if (cq->ring.count == cq->ring.size) {
		pr_warn_ratelimited("madproxy: overflow of a CQ with %u entries\n", cq->ring.size);
		return;
	}
	cq->entries[ring_push(&cq->ring)] = *wc;
	if (cq->is_armed) {
		cq->is_armed = false;
		queue_work(system_highpri_wq, &cq->notify_work);
	}
}

void madproxy_discard_completions(struct ib_cq *ib, const struct ib_qp *qp)
{
	struct completion_queue *cq = to_cq(ib);
	unsigned int i;

	for (i = 0; i < cq->ring.count; i++) {
		struct ib_wc *wc = &cq->entries[(cq->ring.first + i) % cq->ring.size];

		if (wc->qp == qp)
			wc->qp = NULL;
	}
}

const struct ib_device_ops madproxy_completion_ops = {
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	INIT_RDMA_OBJ_SIZE(ib_cq, completion_queue, ib),
};
