/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The ioctl of /dev/madtun_cm that describes the network interface of a RoCE GID table entry. */
#ifndef MADTUN_CM_GID_QUERY_H
#define MADTUN_CM_GID_QUERY_H

#include <linux/ioctl.h>
#include <linux/types.h>

struct madtun_cm_gid_query {
	/* Input. */
	__u32 device_index;
	__u32 port_number;
	__u32 gid_index;
	/* Output. The entry may have changed since the caller read it, so compare gid and ifindex. */
	__u8 gid[16];
	__u32 ifindex; /* In the interface's own network namespace. */
	__u32 mtu;
	__u16 vlan_id; /* The tag that the adapter adds, or zero. */
	__u8 has_other_vlan; /* The stack of interfaces has a tag besides that one. */
	__u8 reserved;
	__u8 service_levels[4]; /* Indexed by bits 3 and 4 of the ToS. */
};

#define MADTUN_CM_QUERY_GID _IOWR(0x1b, 0xd0, struct madtun_cm_gid_query)

#ifdef __KERNEL__
struct ib_device;
int madtun_cm_query_gid(struct ib_device *device, struct madtun_cm_gid_query *query);
#endif

#endif
