/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * An InfiniBand adapter for tests, whose QP0 and QP1 end in a character device.
 *
 * It is a driver with no hardware, so everything above it is the kernel's own: ib_mad, ib_umad,
 * ib_cm, the GID and P_Key caches, and sysfs. A relay in user space sets the port's
 * attributes, reads the MADs that are sent, and writes those to be received. The driver has no
 * process_mad, so even an SMP for the port itself goes to the relay.
 *
 * UD and RC messages bypass the relay and the simulated switches. The module copies each one whole,
 * within an adapter or between two, if it passes the checks of a receiving adapter.
 */
#ifndef MADPROXY_ADAPTER_H
#define MADPROXY_ADAPTER_H

#include <rdma/ib_verbs.h>

#include "madproxy.h"

#define MAX_WORK_REQUESTS 8192
#define MAX_COMPLETIONS 65536 /* IPoIB without an SRQ requests more than 32768. */
#define MAX_SGE 4
#define MAX_INLINE_DATA 512
#define MAX_MESSAGE_SIZE SZ_1G
#define MAX_OUTSTANDING_READS 16
#define PORT_MTU IB_MTU_2048

/* Guards the port attributes and the queues of all adapters, because a transfer involves two. */
extern spinlock_t madproxy_lock;

struct queue_pair;

struct adapter {
	struct ib_device ib;
	struct mutex setup; /* Serialises MADPROXY_SET_PORT. */
	bool is_registered;
	int guid_count;
	struct kobject *iov;
	wait_queue_head_t has_sent;

	/* madproxy_lock guards the following fields. */
	bool is_removed;
	struct madproxy_port port;
	u32 kernel_capabilities; /* Those that ib_cm and issm have set. */
	struct queue_pair *mad_qps[2];
	struct list_head sent;
	unsigned int sent_count;
};

static inline struct adapter *to_adapter(struct ib_device *ib)
{
	return container_of(ib, struct adapter, ib);
}

/* kind.c */
int madproxy_kinds_init(void);
void madproxy_kinds_exit(void);
int madproxy_get_guid_count(void);
u32 madproxy_get_core_capabilities(void);
struct device *madproxy_get_parent(struct device *default_parent);
struct kobject *madproxy_add_iov(struct ib_device *ib);

extern const struct ib_device_ops madproxy_completion_ops;
extern const struct ib_device_ops madproxy_memory_ops;
extern const struct ib_device_ops madproxy_qp_ops;
extern const struct ib_device_ops madproxy_ud_ops;

/* port.c */
int madproxy_set_port(struct adapter *adapter, const struct madproxy_port *port);
void madproxy_remove_adapter(struct adapter *adapter);

/* mads.c */
bool madproxy_pop_sent(struct adapter *adapter, struct madproxy_datagram *datagram);
int madproxy_receive(struct adapter *adapter, const struct madproxy_datagram *datagram);

#endif
