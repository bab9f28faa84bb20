// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The transfers of QP0 and QP1, to and from the relay.
 *
 * The adapter has no DMA device, so the address in a kernel work request is a kernel pointer. A send
 * completes at once, so nothing in the kernel ever waits for the relay; if the relay is too far
 * behind, the MAD is lost, as it might be on a fabric.
 */
#include <rdma/ib_mad.h>

#include "queues.h"

#define MAX_SENT 4096

struct sent_datagram {
	struct list_head node;
	struct madproxy_datagram datagram;
};

static void *get_sge_buffer(const struct ib_sge *sge)
{
	return (void *)(uintptr_t)sge->addr;
}

static void fill_datagram(struct madproxy_datagram *datagram, const struct ib_qp *qp,
			  const struct ib_ud_wr *ud)
{
	const struct rdma_ah_attr *attr = &to_ah(ud->ah)->attr;
	size_t size = 0;
	int i;

	*datagram = (struct madproxy_datagram){
		.local_qp = qp->qp_num,
		.peer_qp = ud->remote_qpn,
		.flow_label = attr->grh.flow_label,
		.peer_lid = rdma_ah_get_dlid(attr),
		.pkey_index = ud->pkey_index,
		.sl = attr->sl,
		.path_bits = rdma_ah_get_path_bits(attr),
		.has_grh = !!(attr->ah_flags & IB_AH_GRH),
		.gid_index = attr->grh.sgid_index,
		.hop_limit = attr->grh.hop_limit,
		.traffic_class = attr->grh.traffic_class,
	};
	memcpy(datagram->peer_gid, &attr->grh.dgid, sizeof(datagram->peer_gid));
	for (i = 0; i < ud->wr.num_sge; i++) {
		const struct ib_sge *sge = &ud->wr.sg_list[i];
		const size_t part = min_t(size_t, sge->length, sizeof(datagram->mad) - size);

		memcpy(datagram->mad + size, get_sge_buffer(sge), part);
		size += part;
	}
}

/*
 * ib_mad calls this under its own spinlocks. Once the adapter is being removed, each send is flushed,
 * so that no consumer waits for a response.
 */
int madproxy_post_mads(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	struct adapter *adapter = to_adapter(ib->device);
	unsigned long flags;

	spin_lock_irqsave(&madproxy_lock, flags);
	for (; wr && wr->opcode == IB_WR_SEND; wr = wr->next) {
		const struct ib_wc wc = {
			.wr_id = wr->wr_id,
			.qp = ib,
			.opcode = IB_WC_SEND,
			.status = adapter->is_removed ? IB_WC_WR_FLUSH_ERR : IB_WC_SUCCESS,
		};
		struct sent_datagram *sent = NULL;

		if (adapter->sent_count < MAX_SENT)
			sent = kmalloc(sizeof(*sent), GFP_ATOMIC);
		if (sent) {
			fill_datagram(&sent->datagram, ib, ud_wr(wr));
			list_add_tail(&sent->node, &adapter->sent);
			adapter->sent_count++;
		}
		madproxy_add_completion(ib->send_cq, &wc);
	}
	spin_unlock_irqrestore(&madproxy_lock, flags);
	wake_up(&adapter->has_sent);
	*bad = wr;
	return wr ? -EINVAL : 0;
}

bool madproxy_pop_sent(struct adapter *adapter, struct madproxy_datagram *datagram)
{
	struct sent_datagram *sent;

	spin_lock_irq(&madproxy_lock);
	sent = list_first_entry_or_null(&adapter->sent, struct sent_datagram, node);
	if (sent) {
		list_del(&sent->node);
		adapter->sent_count--;
	}
	spin_unlock_irq(&madproxy_lock);
	if (!sent)
		return false;
	*datagram = sent->datagram;
	kfree(sent);
	return true;
}

static void fill_grh(struct ib_grh *grh, const struct madproxy_port *port,
		     const struct madproxy_datagram *datagram)
{
	const struct ib_global_route route = {
		.dgid.global = { port->subnet_prefix, port->guids[datagram->gid_index] },
		.flow_label = datagram->flow_label,
		.hop_limit = datagram->hop_limit,
		.traffic_class = datagram->traffic_class,
	};

	madproxy_fill_grh(grh, &route, datagram->peer_gid);
}

int madproxy_receive(struct adapter *adapter, const struct madproxy_datagram *datagram)
{
	struct ib_wc wc = {
		.opcode = IB_WC_RECV,
		.byte_len = sizeof(struct ib_grh) + MADPROXY_MAD_SIZE,
		.port_num = 1,
		.src_qp = datagram->peer_qp,
		.slid = datagram->peer_lid,
		.sl = datagram->sl,
		.pkey_index = datagram->pkey_index,
		.dlid_path_bits = datagram->path_bits,
		.wc_flags = datagram->has_grh ? IB_WC_GRH : 0,
	};
	struct queue_pair *qp;
	int error = -ENOBUFS;

	if (datagram->local_qp >= ARRAY_SIZE(adapter->mad_qps) ||
	    datagram->gid_index >= MADPROXY_GUIDS)
		return -EINVAL;
	spin_lock_irq(&madproxy_lock);
	qp = adapter->mad_qps[datagram->local_qp];
	if (qp && qp->ring.count) {
		const struct posted_receive *receive = &qp->receives[ring_pop(&qp->ring)];
		struct ib_grh *grh = get_sge_buffer(receive->sges);

		/* The buffer reserves space for a GRH even if the packet had none. */
		fill_grh(grh, &adapter->port, datagram);
		memcpy(grh + 1, datagram->mad, MADPROXY_MAD_SIZE);
		wc.wr_id = receive->wr_id;
		wc.qp = &qp->ib;
		madproxy_add_completion(qp->ib.recv_cq, &wc);
		error = 0;
	}
	spin_unlock_irq(&madproxy_lock);
	return error;
}
